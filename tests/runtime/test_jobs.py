from counterlens.runtime.jobs import MAX_BYTES_IN_FLIGHT, run_jobs


def test_no_job_starts_while_the_running_ones_fill_the_byte_limit():
    started_keys = []

    def create_jobs():
        for index in range(10):
            started_keys.append(index)
            yield str(index), MAX_BYTES_IN_FLIGHT // 2

    results = run_jobs(create_jobs(), str, (), 64, get_byte_count=int)
    in_flight_counts = [len(started_keys) - completed_count for completed_count, _ in enumerate(results)]
    assert in_flight_counts == [2] * 9 + [1]
