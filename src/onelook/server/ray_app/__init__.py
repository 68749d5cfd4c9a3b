"""The server as a Ray Serve application. `onelook.server.ray_app:build` is its import path.

Importing this package does not import Ray, because `cluster.py` must set Ray's environment first.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ray.serve import Application


def build(arguments: dict[str, Any]) -> "Application":  # noqa: UP037, as Ray evaluates the annotations
    """Build the application for `serve run`, `serve deploy` and KubeRay. `deployment.Arguments` lists the arguments."""
    from onelook.server.ray_app.deployment import Arguments

    return Arguments.model_validate(arguments).application()
