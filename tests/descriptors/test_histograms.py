import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from raspireader_pad.descriptors.histograms import (
    build_rotation_mapping,
    build_uniform_mapping,
    compute_histogram,
    pack_bits,
)


@given(st.integers(1, 16), arrays(np.uint16, array_shapes(max_dims=3)))
def test_pack_bits_round_trips(bit_count, codes):
    codes = codes.astype(int) % (1 << bit_count)
    packed = pack_bits(((codes >> bit) & 1 == 1 for bit in range(bit_count)), bit_count)
    np.testing.assert_array_equal(packed, codes)


def test_histogram_holds_relative_frequencies_of_codes_or_bins():
    codes = np.array([[0, 1], [1, 2]], np.uint8)
    assert compute_histogram(codes, 2).tolist() == [0.25, 0.5, 0.25, 0]
    assert compute_histogram(codes, 2, np.array([1, 0, 1, 2])).tolist() == [0.5, 0.5, 0]


def test_uniform_codes_get_consecutive_bins_and_others_get_bin_zero():
    bit_strings = [f"{code:08b}" for code in range(256)]
    is_uniform = np.array([sum(text[i] != text[i - 1] for i in range(8)) <= 2 for text in bit_strings])
    assert build_uniform_mapping(8)[is_uniform].tolist() == list(range(1, 59))
    assert not build_uniform_mapping(8)[~is_uniform].any()


@pytest.mark.parametrize(("bit_count", "class_count"), [(4, 6), (8, 36)])
def test_rotation_mapping_groups_exactly_the_rotations_of_a_code(bit_count, class_count):
    mapping = build_rotation_mapping(bit_count)
    assert set(mapping) == set(range(class_count))
    for code in range(1 << bit_count):
        bit_string = f"{code:0{bit_count}b}"
        assert mapping[code] == mapping[int(bit_string[1:] + bit_string[0], 2)]
