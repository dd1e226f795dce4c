"""The frames of a video file."""

from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from coach_pipeline.datasets.index.listing import VIDEO_SUFFIXES
from coach_runtime.errors import InputError, SetupError

# No playlist, which could name other files or hosts.
_CONTAINERS = "mov,avi,matroska,mpeg,mpegts,asf"


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def require_decoder(path: Path) -> None:
    try:
        import av  # noqa: F401
    except ImportError as error:
        raise SetupError(
            f"Reading {path} needs PyAV. Install coach with its `video` extra, or: pip install av"
        ) from error


def read_frames(path: Path) -> Iterator[tuple[Image.Image, float | None]]:
    """Upright, each with its time in seconds. Damage is an InputError, once it is reached."""
    import av

    try:
        with (
            path.open("rb") as file,
            av.open(file, "r", options={"format_whitelist": _CONTAINERS}) as video,
        ):
            if not video.streams.video:
                raise ValueError("it has no video")
            stream, packets, frames = video.streams.video[0], 0, 0
            for packet in video.demux(stream):
                packets += packet.size > 0
                for frame in packet.decode():
                    frames += 1
                    yield frame.to_image().rotate(frame.rotation, expand=True), frame.time
            if not frames or packets < stream.frames:
                raise ValueError(f"it ends early, after {frames} frames")
    except (av.FFmpegError, OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path}: {reason}. Replace it or leave it out.") from error
