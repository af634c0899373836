from decodecli.records.saved import load as load  # SHIM
