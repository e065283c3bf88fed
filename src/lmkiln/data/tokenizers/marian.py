"""Marian's two SentencePiece models as tokenizers of the tokenizers library, over the ids of its vocab.json."""

from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from lmkiln.data.tokenizers.tokenizer import MARIAN_FILES
from lmkiln.util.errors import import_extra
from lmkiln.util.files import read_json, write_text

_NEVER = -1e4  # The score of a piece that only the other side's model has.


def convert_marian(folder: Path) -> None:
    """Writes a tokenizer for each side into a Marian tokenizer's folder."""
    formats = import_extra("sentencepiece.sentencepiece_model_pb2", "marian", "A Marian model")
    if (folder / "target_vocab.json").exists():
        raise ValueError("it has a separate vocabulary for each side")
    ids = read_json(folder / "vocab.json")
    for side, name in zip(("source", "target"), MARIAN_FILES, strict=True):
        trained = formats.ModelProto.FromString((folder / f"{side}.spm").read_bytes())
        scores = {piece.piece: piece.score for piece in trained.pieces if piece.type == piece.NORMAL}
        pieces = [(piece, scores.get(piece, _NEVER)) for piece in sorted(ids, key=ids.__getitem__)]
        tokenizer = Tokenizer(models.Unigram(pieces, ids["<unk>"], False))
        table = trained.normalizer_spec.precompiled_charsmap
        steps = [normalizers.Strip(), normalizers.Replace(Regex(" {2,}"), " ")]
        if table:
            steps.insert(0, normalizers.Precompiled(table))
        tokenizer.normalizer = normalizers.Sequence(steps)
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        tokenizer.decoder = decoders.Metaspace()
        tokenizer.add_special_tokens([piece for piece in ("</s>", "<unk>", "<pad>") if piece in ids])
        write_text(folder / name, tokenizer.to_str())
