"""Raw vectors from public sources: Fashion-MNIST, SIFT of photographs, WordNet, .fvecs files."""

import gzip
from collections.abc import Sequence
from itertools import compress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Ints = NDArray[np.int64]

FASHION = Path("/usr/share/datasets/fashion-mnist")
WORDNET = Path("/usr/share/wordnet")
PHOTO_FOLDERS = (Path("/usr/share/wallpapers"), Path("/usr/share/backgrounds"))
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MPNET = "sentence-transformers/all-mpnet-base-v2"

SIFT_CONTRAST = 0.01
SIFT_PER_PHOTO = 60_000
SIFT_MAX_SIDE = 3200
BATCH_TOKENS = 1024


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


def normalized(vectors: Floats) -> Floats:
    """Scale vectors to length 1."""
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True), np.float32)


def sentence_embeddings(texts: Sequence[str], model: str = MINILM) -> Floats:
    """Embed each text as one vector of length 1.  Products are in bfloat16 where that is faster."""
    import torch
    from sentence_transformers import SentenceTransformer

    encoder = SentenceTransformer(model, device="cpu")
    lengths = np.array([len(ids) for ids in encoder.tokenizer(list(texts))["input_ids"]])
    has_bfloat16 = "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    # Texts of one length are run together, so that nothing is padded.
    with torch.autocast("cpu", torch.bfloat16, enabled=has_bfloat16):
        parts = [
            encoder.encode(list(compress(texts, lengths == n)), batch_size=BATCH_TOKENS // n)
            for n in map(int, np.unique(lengths))
        ]
    result = np.empty((len(texts), parts[0].shape[1]), np.float32)
    result[np.argsort(lengths, kind="stable")] = np.concatenate(parts)
    return result


def token_embeddings(texts: Sequence[str]) -> list[Floats]:
    """Embed each text as MiniLM's output for each of its tokens."""
    from sentence_transformers import SentenceTransformer

    rows = SentenceTransformer(MINILM).encode(list(texts), output_value="token_embeddings")
    return [np.asarray(row, np.float32) for row in rows]


def read_vecs(path: Path) -> NDArray[np.int32]:
    """Read an .ivecs file; view the result as float32 for an .fvecs file."""
    words = np.fromfile(path, "<i4")
    if not len(words) or words[0] < 1 or len(words) % (words[0] + 1):
        raise ValueError(f"{path} is not an .fvecs or .ivecs file")
    records = words.reshape(-1, words[0] + 1)
    if (records[:, 0] != words[0]).any():
        raise ValueError(f"the vectors in {path} differ in length")
    return np.ascontiguousarray(records[:, 1:])
