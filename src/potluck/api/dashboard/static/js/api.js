// The node's HTTP routes. Paths are relative, so the page works under a proxy's prefix.

const UNREACHABLE = "This node stopped answering. Check that `potluck up` is running, then try again.";

let reloading = false;

/** An error that the node reported, or the loss of the connection to it. */
export class ApiError extends Error {
  constructor({ code, message }) {
    super(message);
    this.code = code;
  }
}

/** A route's JSON response. With a body, the method is POST. */
export async function call(path, options) {
  const response = await send(path, options);
  return response.json().catch(throwUnreachable);
}

/** The lines of a streamed response, as they come. */
export async function* lines(path, options) {
  const response = await send(path, options);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { done, value } = await reader.read().catch(throwUnreachable);
    if (done) return;
    const parts = (rest + value).split("\n");
    rest = parts.pop();
    yield* parts.filter(Boolean);
  }
}

export async function send(path, { body, method = body ? "POST" : "GET", signal } = {}) {
  const headers = body && { "Content-Type": "application/json" };
  const request = { method, headers, body: JSON.stringify(body), signal, cache: "no-store" };
  const response = await fetch(path, request).catch(throwUnreachable);
  if (response.ok) return response;
  if (response.status === 401 && !reloading) {
    reloading = true;
    location.reload(); // Without a session, this address is the sign-in page.
  }
  const { error } = await response.json().catch(throwUnreachable);
  throw new ApiError(error ?? { code: "error", message: `The node answered ${response.status}.` });
}

export function throwUnreachable(cause) {
  if (cause?.name === "AbortError") throw cause;
  throw new ApiError({ code: "unreachable", message: UNREACHABLE });
}
