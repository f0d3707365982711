from scripted import STOP, answer, make_request, run

from tilefill.decoding.autoregressive import left_to_right


def test_each_token_follows_from_all_before_it_and_runs_once():
    done = run(left_to_right, make_request(4, 4), lambda canvas, _position, _query: answer(sum(canvas)))
    assert done.tokens == [6, 12, 24, 48]
    assert [len(step.tokens) for step in done.steps] == [4, 1, 1, 1]


def test_no_pass_follows_a_stop_token():
    done = run(left_to_right, make_request(4, 9), lambda _canvas, at, _query: answer(STOP if at == 6 else at))
    assert (done.tokens, done.passes) == ([4, 5], 3)


def test_noise_depends_on_seed_and_position_alone():
    def keys(prompt_length, seed):
        request = make_request(prompt_length, 10 - prompt_length, temperature=1.0, seed=seed)
        return run(left_to_right, request, lambda _canvas, _position, query: answer(query.noise_key)).tokens

    assert keys(2, seed=1)[3:] == keys(5, seed=1)
    assert len({*keys(2, seed=1), *keys(2, seed=2)}) == 16
