"""A loopback mock of the hosted providers' chat endpoints."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

RATIONALE = "A red circle is left of a blue square."


def create_openai_response(text, is_refusal):
    message = {"role": "assistant", "content": None if is_refusal else text, "refusal": text if is_refusal else None}
    usage = {"prompt_tokens": 9, "completion_tokens": 7, "total_tokens": 16}
    choice = {"index": 0, "message": message, "finish_reason": "stop"}
    return {"id": "1", "object": "chat.completion", "created": 0, "model": "m", "choices": [choice], "usage": usage}


def create_anthropic_response(text, is_refusal):
    content = [{"type": "text", "text": text}] if text else []
    reason = "refusal" if is_refusal else "end_turn"
    message = {"id": "1", "type": "message", "role": "assistant", "model": "m", "content": content}
    return message | {"stop_reason": reason, "usage": {"input_tokens": 9, "output_tokens": 7}}


def create_google_response(text, is_refusal):
    candidate = {
        "content": {"role": "model", "parts": [{"text": text}]},
        "finishReason": "SAFETY" if is_refusal else "STOP",
    }
    usage = {"promptTokenCount": 9, "candidatesTokenCount": 7, "totalTokenCount": 16}
    return {"candidates": [candidate], "usageMetadata": usage}


def create_ollama_response(text, is_refusal):
    message = {"role": "assistant", "content": text}
    return {"message": message, "done": True, "done_reason": "stop", "prompt_eval_count": 9, "eval_count": 7}


RESPONSE_FACTORIES = {
    "/chat/completions": create_openai_response,
    "/v1/messages": create_anthropic_response,
    ":generateContent": create_google_response,
    "/api/chat": create_ollama_response,
}


class MockProvider(ThreadingHTTPServer):
    """Performs the actions in `script`, then answers. An action is a status code,
    a status code with a body, "hang", "refuse", "empty" or "no credit"."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), MockProviderHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script = []
        self.requests = []
        self.retry_after = "0"
        self.closed = threading.Event()
        self.barrier = None
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self.closed.set()
        self.shutdown()
        self.server_close()


class MockProviderHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        key = " ".join(self.headers.get(name, "") for name in ("Authorization", "X-Api-Key", "X-Goog-Api-Key"))
        server.requests.append({"body": body, "key": key})
        action = server.script.pop(0) if server.script else "answer"
        if server.barrier:
            server.barrier.wait(20)
        if action == "hang":
            server.closed.wait()
        elif action == "no credit":
            self.send_json(429, {"error": {"code": "insufficient_quota", "message": "no credit"}})
        elif isinstance(action, tuple):
            self.send_json(*action)
        elif isinstance(action, int):  # quoting the key, as some services do
            self.send_json(
                action, {"type": "error", "error": {"code": action, "message": f"status {action} for {key}"}}
            )
        else:
            create_response = next(
                create_response
                for path_suffix, create_response in RESPONSE_FACTORIES.items()
                if path_suffix in self.path
            )
            self.send_json(
                200,
                create_response({"answer": RATIONALE, "refuse": "I cannot.", "empty": ""}[action], action == "refuse"),
            )

    def send_json(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        if self.server.retry_after is not None:
            self.send_header("Retry-After", self.server.retry_after)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *args):
        pass
