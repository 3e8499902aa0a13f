"""Completions, chats and transcriptions, in the forms of OpenAI's API."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, Sequence
from email import policy
from email.parser import BytesParser
from typing import Any

from toolkit.errors import InputError
from toolkit.inference.transcripts import subtitles
from toolkit.protocol.bodies import Document
from toolkit.serving.api.generation_requests import (
    GenerationRequest,
    OpenAiChat,
    OpenAiCompletion,
    OpenAiTranscription,
)
from toolkit.serving.api.model_choice import model_for
from toolkit.serving.catalog import Catalog
from toolkit.serving.served_model import ServedModel
from toolkit.tasks import Prediction

_LANGUAGE_MODEL, _SPEECH = "text-generation", "automatic-speech-recognition"
_TEXT_TASKS = (_LANGUAGE_MODEL, "text2text-generation", "translation", "summarization")
# As in OpenAI's API.
_COMPLETION_TOKENS = 16
_MAX_FORM_FIELDS = 32

Events = AsyncGenerator[Document, None]


async def chat(catalog: Catalog, body: bytes, named: str | None) -> Document | Events:
    request = OpenAiChat.of(body)
    model = model_for(catalog, request.model or named, _LANGUAGE_MODEL)
    limit = request.max_completion_tokens or request.max_tokens or model.info.max_length
    messages = [own.for_template() for own in request.messages]
    return await _Completion(model, request, is_chat=True).answer([messages], limit)


async def completion(catalog: Catalog, body: bytes, named: str | None) -> Document | Events:
    request = OpenAiCompletion.of(body)
    model = model_for(catalog, request.model or named, *_TEXT_TASKS)
    limit = request.max_tokens or _COMPLETION_TOKENS
    return await _Completion(model, request, is_chat=False).answer(request.prompt, limit)


class _Completion:
    def __init__(self, model: ServedModel, request: GenerationRequest, *, is_chat: bool) -> None:
        self._model, self._request, self._is_chat = model, request, is_chat
        kind = "chat.completion.chunk" if request.stream else "chat.completion"
        self._header = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": kind if is_chat else "text_completion",
            "created": int(time.time()),
            "model": model.name,
        }

    async def answer(self, prompts: Sequence[Any], limit: int | None) -> Document | Events:
        model, options = self._model, self._request.task_options(limit)
        if self._request.stream:
            return self._events([*prompts], options)
        found = await model.predict([*prompts], options, model.task.name)
        choices = [
            self._choice(index, own[model.task.text_key], own["finish_reason"], "message")
            for index, own in enumerate(found)
        ]
        return {**self._header, "choices": choices, "usage": _usage(found)}

    async def _events(self, prompts: list[Any], options: Document) -> Events:
        pieces: asyncio.Queue[tuple[int, str] | None] = asyncio.Queue()
        future = self._model.predict(
            prompts, options, self._model.task.name, lambda *piece: pieces.put_nowait(piece)
        )
        future.add_done_callback(lambda _: pieces.put_nowait(None))
        is_first = True
        try:
            while piece := await pieces.get():
                yield {**self._header, "choices": [self._choice(*piece, None, has_role=is_first)]}
                is_first = False
        finally:
            # If the client has hung up, this stops the generation.
            future.cancel()
        for index, own in enumerate(found := future.result()):
            last = self._choice(index, "", own["finish_reason"], has_role=is_first)
            yield {**self._header, "choices": [last]}
        if self._request.stream_options.include_usage:
            yield {**self._header, "choices": [], "usage": _usage(found)}

    def _choice(
        self, index: int, text: str, reason: str | None, key: str = "delta", has_role: bool = True
    ) -> Document:
        role = {"role": "assistant"} if has_role else {}
        content = {key: {**role, "content": text}} if self._is_chat else {"text": text}
        return {"index": index, **content, "logprobs": None, "finish_reason": reason}


def _usage(found: Sequence[Prediction]) -> Document:
    prompt, new = (sum(own[key] for own in found) for key in ("prompt_tokens", "new_tokens"))
    return {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}


async def transcription(
    catalog: Catalog, body: bytes, named: str | None, content_type: str
) -> Document | str:
    fields = await asyncio.to_thread(_form_fields, body, content_type)
    if "file" not in fields:
        raise InputError("The request has no 'file'.", "Send the sound in a multipart form.")
    sound = fields.pop("file")
    texts = {name: value.decode(errors="replace") for name, value in fields.items() if value}
    request = OpenAiTranscription.of_document(texts)
    model, form = model_for(catalog, request.model or named, _SPEECH), request.response_format
    options = {"language": request.language, "return_timestamps": form not in ("json", "text")}
    (found,) = await model.predict([sound], options, _SPEECH)
    if form in ("srt", "vtt"):
        return "".join(subtitles(found["segments"], f".{form}"))
    if form == "text":
        return f"{found['text']}\n"
    usage = {"usage": {"type": "duration", "seconds": found["duration"]}}
    if form == "json":
        return {"text": found["text"], **usage}
    segments = [{"id": index, **own} for index, own in enumerate(found["segments"])]
    return {"task": "transcribe", **found, "segments": segments, **usage}


def _form_fields(body: bytes, content_type: str) -> dict[str, bytes]:
    header = f"Content-Type: {content_type}\r\n\r\n".encode(errors="replace")
    parts: Any = list(BytesParser(policy=policy.HTTP).parsebytes(header + body).iter_parts())
    if len(parts) > _MAX_FORM_FIELDS:
        raise InputError(f"The form has over {_MAX_FORM_FIELDS} fields.", "Send fewer.")
    names = (str(own.get_param("name", "", "Content-Disposition")) for own in parts)
    values = (own.get_payload(decode=True) or b"" for own in parts)
    # A repeated field keeps the value that sorts last, so that "segment" cannot hide "word".
    return dict(sorted(zip(names, values, strict=True)))
