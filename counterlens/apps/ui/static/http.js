// Requests to the page's own server.

export class RequestError extends Error {
  /** `status` is the HTTP status, or 0 if the server could not be reached. */
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** Send `body` (a Blob as it is, anything else as JSON), and return the response's JSON. Throws a RequestError. */
export async function sendRequest(method, url, body) {
  const isJson = body !== undefined && !(body instanceof Blob);
  const options = isJson ? { body: JSON.stringify(body), headers: { "Content-Type": "application/json" } } : { body };
  let response;
  try {
    response = await fetch(url, { method, ...options });
  } catch {
    throw new RequestError("the server is not answering; start it again, then retry", 0);
  }
  const result = await response.json().catch(() => null);
  if (!response.ok) {
    const message = typeof result?.detail === "string" ? result.detail : `the server answered with status ${response.status}`;
    throw new RequestError(message, response.status);
  }
  return result;
}
