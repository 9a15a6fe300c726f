"""Tables from files as people save them, and the model files that they feed.

Start with `model_file.py`. `reading.py` turns a file into a `Table`, through `formats/` and
`values/`. `feeding.py` turns that into a model's arguments, through `prepare/` and `copies/`.
"""
