"""Raw vectors from public sources: Fashion-MNIST, SIFT of photographs, WordNet, .fvecs files."""

import gzip
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Ints = NDArray[np.int64]

FASHION = Path("/usr/share/datasets/fashion-mnist")
WORDNET = Path("/usr/share/wordnet")
PHOTO_FOLDERS = (Path("/usr/share/wallpapers"), Path("/usr/share/backgrounds"))
MINILM = "Xenova/all-MiniLM-L6-v2"
MPNET = "sentence-transformers/all-mpnet-base-v2"

SIFT_CONTRAST = 0.01
SIFT_PER_PHOTO = 60_000
SIFT_MAX_SIDE = 3200
MINILM_BATCH_TOKENS = 1024
MINILM_MAX_TOKENS = 128


def fashion(part: str) -> tuple[Floats, Ints]:
    """Return the images and class labels of Fashion-MNIST's "train" or "t10k" part."""

    def payload(name: str, header: int) -> NDArray[np.uint8]:
        raw = gzip.decompress((FASHION / f"{part}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(raw, np.uint8, offset=header)

    images = payload("images-idx3", 16).reshape(-1, 784)
    return images.astype(np.float32), payload("labels-idx1", 8).astype(np.int64)


def photographs() -> list[Path]:
    """List the installed wallpapers, taking the largest file of those in several sizes."""
    largest: dict[Path, Path] = {}
    for folder in PHOTO_FOLDERS:
        for path in sorted(folder.rglob("*")):
            if path.suffix.lower() not in (".jpg", ".jpeg", ".png") or path.is_symlink():
                continue
            if "contents" in path.parts:
                picture = Path(*path.parts[: path.parts.index("contents")])
            else:
                picture = path.with_name(path.stem.split("_")[0])
            if picture not in largest or path.stat().st_size > largest[picture].stat().st_size:
                largest[picture] = path
    return list(largest.values())


def sift() -> Floats:
    """Compute the distinct SIFT descriptors of the wallpapers."""
    import cv2

    detector = cv2.SIFT.create(nfeatures=SIFT_PER_PHOTO, contrastThreshold=SIFT_CONTRAST)
    found = []
    for path in photographs():
        image = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)
        if image is None:
            raise OSError(f"cannot read {path}")
        scale = SIFT_MAX_SIDE / max(image.shape)
        if scale < 1:
            image = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        _, descriptors = detector.detectAndCompute(image, None)
        if descriptors is not None:
            found.append(descriptors.astype(np.uint8))
    distinct = np.unique(np.concatenate(found).view("V128"))
    return distinct.view(np.uint8).reshape(-1, 128).astype(np.float32)


def wordnet() -> tuple[list[str], list[str]]:
    """Return WordNet's distinct glosses, and the head word of each."""
    heads: dict[str, str] = {}
    for part in ("noun", "verb", "adj", "adv"):
        for line in (WORDNET / f"data.{part}").read_text(encoding="latin-1").splitlines():
            if not line.startswith(" "):
                fields, _, gloss = line.partition(" | ")
                word = fields.split()[4].partition("(")[0]
                heads.setdefault(gloss.strip(), word.replace("_", " "))
    return list(heads), list(heads.values())


def wordnet_lemmas() -> list[str]:
    """Return WordNet's distinct words and phrases."""
    lines = (
        line
        for part in ("noun", "verb", "adj", "adv")
        for line in (WORDNET / f"index.{part}").read_text(encoding="latin-1").splitlines()
    )
    return sorted({line.split()[0].replace("_", " ") for line in lines if not line.startswith(" ")})


def token_embeddings(texts: Sequence[str]) -> Iterator[tuple[int, Floats]]:
    """Yield each text's position and MiniLM's output for its tokens, shortest text first."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json")).compile()
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    model = onnxruntime.InferenceSession(
        hf_hub_download(MINILM, "onnx/model.onnx"), options, providers=["CPUExecutionProvider"]
    )

    # Texts of one length are run together, so that nothing is padded.
    by_length: dict[int, list[tuple[int, list[int]]]] = {}
    for position, text in enumerate(texts):
        tokens = [token for token in tokenizer.encode(text).ids if token][:MINILM_MAX_TOKENS]
        by_length.setdefault(len(tokens), []).append((position, tokens))
    for length, group in sorted(by_length.items()):
        step = MINILM_BATCH_TOKENS // length
        for start in range(0, len(group), step):
            positions, rows = zip(*group[start : start + step], strict=True)
            ids = np.array(rows, np.int64)
            feed = {
                "input_ids": ids,
                "attention_mask": np.ones_like(ids),
                "token_type_ids": np.zeros_like(ids),
            }
            yield from zip(positions, model.run(None, feed)[0], strict=True)


def normalized(vectors: Floats) -> Floats:
    """Scale vectors to length 1."""
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True), np.float32)


def sentence_embeddings(texts: Sequence[str]) -> Floats:
    """Embed texts as all-MiniLM-L6-v2 does: the mean over tokens, normalized."""
    result = np.empty((len(texts), 384), np.float32)
    for position, tokens in token_embeddings(texts):
        result[position] = tokens.mean(axis=0)
    return normalized(result)


def mpnet_embeddings(texts: Sequence[str]) -> Floats:
    """Embed texts with all-mpnet-base-v2, in 768 dimensions."""
    from sentence_transformers import SentenceTransformer

    return np.asarray(SentenceTransformer(MPNET).encode(list(texts), batch_size=256), np.float32)


def read_vecs(path: Path) -> NDArray[np.int32]:
    """Read an .ivecs file; view the result as float32 for an .fvecs file."""
    words = np.fromfile(path, "<i4")
    if not len(words) or words[0] < 1 or len(words) % (words[0] + 1):
        raise ValueError(f"{path} is not an .fvecs or .ivecs file")
    records = words.reshape(-1, words[0] + 1)
    if (records[:, 0] != words[0]).any():
        raise ValueError(f"the vectors in {path} differ in length")
    return np.ascontiguousarray(records[:, 1:])
