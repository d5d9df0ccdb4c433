// The node's HTTP routes. Paths are relative, so the page works under a proxy's prefix.

const SILENT = "This node stopped answering. Check that `potluck up` is running, then try again.";

let leaving = false;

export class ApiError extends Error {
  constructor({ code, message }) {
    super(message);
    this.code = code;
  }
}

/** The JSON that a route answers. With a body, the method is POST. */
export async function call(path, options) {
  const response = await send(path, options);
  return response.json().catch(broken);
}

/** The lines of a streamed answer, as they come. */
export async function* lines(path, options) {
  const response = await send(path, options);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { done, value } = await reader.read().catch(broken);
    if (done) return;
    const parts = (rest + value).split("\n");
    rest = parts.pop();
    yield* parts.filter(Boolean);
  }
}

export async function send(path, { body, method = body ? "POST" : "GET", signal } = {}) {
  const headers = body && { "Content-Type": "application/json" };
  const request = { method, headers, body: JSON.stringify(body), signal, cache: "no-store" };
  const response = await fetch(path, request).catch(broken);
  if (response.ok) return response;
  if (response.status === 401 && !leaving) {
    leaving = true;
    location.reload(); // Without a session, this address is the sign-in page.
  }
  const { error } = await response.json().catch(broken);
  throw new ApiError(error ?? { code: "error", message: `The node answered ${response.status}.` });
}

export function broken(cause) {
  throw cause?.name === "AbortError" ? cause : new ApiError({ code: "silent", message: SILENT });
}
