from distlog.run.keys import natural_key


def test_keys_sort_naturally_whatever_their_digits():
    keys = ["", *f"1 a t/ t/0 t/02 t/2 t/2/a t/10 t/{'9' * 5000} t/² t/٣".split()]
    assert sorted(keys[1::2] + keys[::2], key=natural_key) == keys
