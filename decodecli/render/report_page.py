from decodecli.render.page import SweepPage as SweepPage  # SHIM
from decodecli.render.page import report_page

page = report_page
