import threading
import time

from trickbag.data.threads import map_in_threads


def test_items_come_in_order_and_slow_ones_from_other_threads():
    def work(number):
        if 100 <= number < 110:
            time.sleep(0.02)
        return number, threading.current_thread()

    numbers, threads = zip(*map_in_threads(work, range(6000)), strict=True)
    assert numbers == tuple(range(6000))
    assert threads[0] is threading.current_thread() is not threads[-1]
