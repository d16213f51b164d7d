"""Rendering with Gymnasium's `MujocoRenderer` while other envs of the process render too.

Each renderer has an OpenGL context of its own, but draws into whichever context is current, and
frees its textures and meshes there. So an env would draw with its neighbour's meshes, or delete
them. These functions make the renderer's own context current first.
"""

from __future__ import annotations

from typing import Any


def make_current(renderer: Any) -> None:
    """Call this before each `renderer.render`. The first frame makes the context by itself."""
    if renderer.viewer is not None:
        renderer.viewer.make_context_current()


def free(renderer: Any) -> None:
    """Free what `renderer` holds, for good. Its own `close` would end GLFW for all other envs."""
    if (viewer := renderer.viewer) is not None:
        viewer.make_context_current()
        viewer.con.free()
        viewer.free()
