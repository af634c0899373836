from decodecli.render.report_view import round_note as round_note  # SHIM
from decodecli.render.report_view import show_race

show = show_race
