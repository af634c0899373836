from decodecli.render.tree_view import Run as Run  # SHIM
from decodecli.render.tree_view import runs as runs
