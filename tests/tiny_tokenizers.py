"""Tokenizers with a token for each byte, and the real ones' handling of a leading space.

The pipelines follow transformers' tokenization_qwen2.py and tokenization_gemma.py, and for Llama 2 the legacy branch
of LlamaConverter in convert_slow_tokenizer.py. In all of them a space merges with the letters of `MERGED_INITIALS`,
but never with a digit.
"""

import string

import transformers as hf
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

MERGED_INITIALS = "YN"


def create_byte_tokenizer(eos_token, control_tokens, merged_initials=MERGED_INITIALS, **options):
    """Byte-level BPE, as in SmolVLM, Qwen, GLM, LFM2 and Mistral 3. It adds no space."""
    merges = [("Ġ", letter) for letter in merged_initials]
    backend = Tokenizer(_create_bpe(sorted(pre_tokenizers.ByteLevel.alphabet()), merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return _wrap_backend(backend, eos_token, control_tokens, options)


def create_sentencepiece_tokenizer(eos_token, control_tokens, add_prefix_space, **options):
    """BPE with byte fallback. Llama 2's adds a space before every text, even one that starts with a space."""
    alphabet = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", *string.ascii_letters, *string.digits]
    backend = Tokenizer(_create_bpe(alphabet, [("▁", letter) for letter in MERGED_INITIALS], byte_fallback=True))
    normalization_steps = [normalizers.Replace(" ", "▁")]
    decoding_steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if add_prefix_space:
        normalization_steps.insert(0, normalizers.Prepend("▁"))
        decoding_steps.append(decoders.Strip(" ", left=1))
    backend.normalizer = normalizers.Sequence(normalization_steps)
    backend.decoder = decoders.Sequence(decoding_steps)
    return _wrap_backend(backend, eos_token, control_tokens, options)


def _create_bpe(alphabet, merges, **options):
    tokens = [*alphabet, *("".join(pair) for pair in merges)]
    return models.BPE({token: index for index, token in enumerate(tokens)}, merges, **options)


def _wrap_backend(backend, eos_token, control_tokens, options):
    tokenizer = hf.TokenizersBackend(
        tokenizer_object=backend, eos_token=eos_token, pad_token="<pad>", padding_side="right", **options
    )
    tokenizer.add_tokens(control_tokens, special_tokens=True)
    return tokenizer
