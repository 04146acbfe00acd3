"""LangChain's standard suites, on a real model."""

import io

import httpx
import pytest
from langchain_tests.integration_tests import ChatModelIntegrationTests
from langchain_tests.unit_tests import ChatModelUnitTests
from PIL import Image

from counterlens import ChatCounterlens

# These check that a message format is accepted, and not what the model says, so they run on the tiny model.
FORMAT_TESTS = (
    *("test_image_inputs", "test_pdf_inputs", "test_anthropic_inputs"),
    *("test_image_tool_message", "test_pdf_tool_message", "test_tool_message_error_status"),
    *("test_tool_message_histories_string_content", "test_tool_message_histories_list_content"),
)


class StandardTestConfig:
    chat_model_class = ChatCounterlens
    supports_image_inputs = supports_pdf_inputs = supports_json_mode = supports_anthropic_inputs = True
    supports_image_tool_message = supports_pdf_tool_message = True
    model_override_value = None

    @pytest.fixture(autouse=True)
    def select_model(self, request, real_model, tiny_smolvlm):
        self.model_override_value = tiny_smolvlm
        self.model_settings = {"model": real_model}
        if request.node.originalname in FORMAT_TESTS:
            self.model_settings = {"model": tiny_smolvlm, "method": "direct"}
        if request.node.originalname == "test_agent_loop":
            request.applymarker(pytest.mark.xfail(reason="the 256M model answers without the optional tool"))

    @property
    def chat_model_params(self):
        return self.model_settings | {"rationale_tokens": 8}


class TestUnit(StandardTestConfig, ChatModelUnitTests):
    pass


class TestIntegration(StandardTestConfig, ChatModelIntegrationTests):
    @property
    def standard_chat_model_params(self):
        return {"max_tokens": 40}

    @pytest.fixture(autouse=True)
    def mock_downloads(self, monkeypatch, photo):
        """The suite fetches one PNG and one PDF from the web."""

        def get_file(url, **kwargs):
            buffer = io.BytesIO()
            Image.open(photo).save(buffer, "PDF" if url.endswith(".pdf") else "PNG")
            return httpx.Response(200, content=buffer.getvalue())

        monkeypatch.setattr(httpx, "get", get_file)
