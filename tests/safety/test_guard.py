KEY = "s\u00e9same ouvre-toi"
BEARER = {"Authorization": f"Bearer {KEY}".encode()}
PAGE = "http://localhost:3000"
OTHER_PAGES = [
    {"Origin": "https://example.com"},
    {"Origin": "null"},
    {"Origin": "http://["},
    {"Origin": "http://127.0.0.1:3000"},
    {"Sec-Fetch-Site": "same-site"},
    {"Sec-Fetch-Site": "cross-site"},
    {"Referer": "http://127.0.0.1:3000/page"},
]


def own_origin(http):
    return {"Origin": str(http.base_url).rstrip("/")}


def test_the_key_opens_every_route_in_either_header(serve):
    http = serve(api_key=KEY)
    assert http.get("/health").status_code == 200
    for path in "/", "/metrics", "/v1/models", "/session", "/health/x":
        for wrong in {}, {"Authorization": "Bearer"}, {"x-api-key": "s"}, {"Potluck-Owner": ""}:
            assert http.get(path, headers=wrong).status_code == 401
        for right in BEARER, {"x-api-key": KEY.encode(), "Authorization": "Bearer stale"}:
            assert http.get(path, headers=right | {"Host": "den"}).status_code == 200
    assert http.get("/", headers={"Authorization": f"Basic {KEY}".encode()}).status_code == 401


def test_a_browser_signs_in_and_out_and_its_cookie_serves_no_other_page(serve):
    http = serve(api_key=KEY)
    page = http.get("/", headers={"Accept": "text/html"})
    assert page.status_code == 401 and "text/html" in page.headers["content-type"]
    cookie = http.post("/session", headers=BEARER).headers["set-cookie"]
    assert "HttpOnly" in cookie and "SameSite=strict" in cookie and "ouvre" not in cookie
    assert http.get("/session").json() == {"signed_in": True}
    for proof in own_origin(http), {"Sec-Fetch-Site": "same-origin"}:
        assert http.post("/v1/cluster/load", headers=proof).status_code == 200
    assert http.post("/v1/cluster/load").status_code == 403
    for headers in OTHER_PAGES:
        for method in "GET", "POST":
            assert http.request(method, "/v1/cluster", headers=headers).status_code == 403
    assert "set-cookie" not in http.post("/session", headers=own_origin(http)).headers

    assert http.delete("/session", headers=own_origin(http)).status_code == 200
    assert not http.cookies
    assert http.get("/v1/cluster", headers={"Cookie": cookie.split(";")[0]}).status_code == 401


def test_without_a_key_no_page_but_the_dashboard_is_answered(serve):
    http = serve()
    for headers in [*OTHER_PAGES, {"Host": "example.com"}, {"Host": "["}]:
        assert http.post("/v1/cluster/load", headers=headers).status_code == 403
    rebound = {"Host": "example.com", "Sec-Fetch-Site": "same-origin"}
    assert http.get("/", headers=rebound).status_code == 403
    for headers in {}, own_origin(http), {"Host": "[::1]:9"}, {"Sec-Fetch-Site": "none"}:
        assert http.post("/v1/cluster/load", headers=headers).json()["local"]
    link = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    assert http.get("/", headers=link).headers["x-frame-options"] == "DENY"
    assert http.get("/v1/cluster", headers=link).status_code == 403
    assert http.get("/", headers=link | {"Sec-Fetch-Dest": "iframe"}).status_code == 403
    assert http.get("/session").json() == {"signed_in": False}


def test_an_allowed_page_or_host_is_answered_but_is_not_the_owner(serve):
    http = serve(origins=(PAGE,), hosts=("den",), owner_token="token")
    asking = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "x-api-key",
    }
    for origin, allowed in (PAGE, PAGE), ("http://localhost:3001", None):
        preflight = http.options("/v1/messages", headers=asking | {"Origin": origin})
        answer = http.post("/v1/messages", headers={"Origin": origin})
        for response in preflight, answer:
            assert response.headers.get("access-control-allow-origin") == allowed
            assert response.is_success == bool(allowed)
    for headers in {"Origin": PAGE}, {"Host": "den:8373"}, {"X-Forwarded-For": "10.0.0.9"}:
        caller = http.post("/v1/cluster/load", headers=headers | {"Potluck-Owner": "guess"}).json()
        assert caller == {"local": False, "owner": False, "managing": True}
    caller = http.post("/api/pull", headers={"Potluck-Owner": "token"}).json()
    assert caller == {"local": True, "owner": True, "managing": False}
