from tools import layer_table


def test_the_page_of_layers_is_current():
    found = layer_table.PAGE.read_text(encoding="utf-8")
    assert found == layer_table.page(), "run `python tools/layer_table.py`"
