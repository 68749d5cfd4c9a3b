"""`onelook pull`: fetch and verify a model ahead of time."""

from onelook.cli.options import AdapterFlag, ModelFlag
from onelook.cli.terminal import printable, say


def pull(model: ModelFlag = None, adapter: AdapterFlag = None) -> None:
    """Download a model, or update a cached branch, and verify it. Prints its folders."""
    from onelook.checkpoint import open_checkpoint
    from onelook.checkpoint.report import verify_files

    checkpoint = open_checkpoint(model, adapter, refresh=True)
    say(f"Verifying {checkpoint.name}")
    verified = verify_files(checkpoint)
    checkpoint.tokenizer()  # Parse it now, or a damaged one would show only when the model loads.
    hashes = f"{len(verified)} files match their published hashes" if verified else "no published hashes are known"
    say(f"{checkpoint.name} is ready: {hashes}")
    for source in checkpoint.sources:
        print(printable(str(source.folder)))
