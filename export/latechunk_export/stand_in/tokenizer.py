"""A small byte-level BPE tokenizer with the real model's added tokens."""

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing
from tokenizers.trainers import BpeTrainer

from latechunk_export.calibration.datasets import CALIBRATION_DIRECTORY, read_sample_texts

_BPE_VOCAB_SIZE = 3000

_QWEN_SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN_SPECIAL_TOKENS = [
    *"""<|endoftext|> <|im_start|> <|im_end|> <|object_ref_start|> <|object_ref_end|> <|box_start|>
    <|box_end|> <|quad_start|> <|quad_end|> <|vision_start|> <|vision_end|> <|vision_pad|>
    <|image_pad|> <|video_pad|> <|audio_start|> <|audio_end|> <tts_pad> <tts_text_bos>
    <tts_text_eod> <tts_text_bos_single> <|audio_pad|>""".split(),  # noqa: SIM905
    "[Q] ",
    "[D] ",
]
_QWEN_ADDED_TOKENS = """<tool_call> </tool_call> <|fim_prefix|> <|fim_middle|> <|fim_suffix|>
    <|fim_pad|> <|repo_name|> <|file_sep|> <tool_response> </tool_response> <think> </think>
    <|chunk_sep|>""".split()  # noqa: SIM905


def create_qwen_tokenizer() -> Tokenizer:
    word_splitter = pre_tokenizers.Split(Regex(_QWEN_SPLIT_PATTERN), "isolated")
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer = _train_bpe(pre_tokenizers.Sequence([word_splitter, byte_level]))
    tokenizer.add_special_tokens(_QWEN_SPECIAL_TOKENS)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in _QWEN_ADDED_TOKENS])
    return tokenizer


def create_encoder_tokenizer() -> Tokenizer:
    tokenizer = _train_bpe(pre_tokenizers.ByteLevel(add_prefix_space=False))
    tokenizer.add_special_tokens(["[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]"])
    tokenizer.post_processor = TemplateProcessing(
        single="[CLS] $A [SEP]",
        special_tokens=[(token, tokenizer.token_to_id(token)) for token in ("[CLS]", "[SEP]")],
    )
    return tokenizer


def _train_bpe(pre_tokenizer: pre_tokenizers.PreTokenizer) -> Tokenizer:
    tokenizer = Tokenizer(BPE())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = BpeTrainer(vocab_size=_BPE_VOCAB_SIZE, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(read_sample_texts([CALIBRATION_DIRECTORY]), trainer)
    return tokenizer
