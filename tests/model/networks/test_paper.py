import numpy as np
import pandas as pd
import pytest

import grimp_ops
from grimp_ops import GrimpImputer, InputError
from tests.support.shops import mask_cells

ANIMAL_INDEXES = np.random.default_rng(0).integers(3, size=160)
TRUTH = pd.DataFrame(
    {
        "animal": np.array(["cat", "dog", "cow"])[ANIMAL_INDEXES],
        "sound": np.array(["meow", "woof", "moo"])[ANIMAL_INDEXES],
        "kilos": np.array([4.0, 30.0, 600.0])[ANIMAL_INDEXES],
    }
)
INCOMPLETE, _ = mask_cells(TRUTH, 0.15, ["sound"])


def build_settings(**options):
    return {"architecture": "paper", "epochs": 40, **options}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"features": "random", "convolution": "gcn", "attention": "diagonal", "loss": "focal"},
        {"features": "embdi", "convolution": "none", "head": "single"},
        {"head": "linear"},
        {"attention": "target", "convolution": "none"},
        {"attention": "weak_diagonal", "convolution": "none"},
    ],
    ids=str,
)
def test_paper_network_learns_an_fd_in_every_variant_and_reloads(options, tmp_path):
    imputer = GrimpImputer(["animal -> sound"], model=build_settings(**options)).fit(INCOMPLETE)
    imputer.save(tmp_path)
    assert GrimpImputer.load(tmp_path).transform(INCOMPLETE).equals(TRUTH)


def test_clean_runs_the_paper_network():
    assert grimp_ops.clean(INCOMPLETE, fds=["animal -> sound"], model=build_settings()).table.equals(TRUTH)


def test_apply_word_vectors_reads_a_fasttext_file(tmp_path):
    def compute_losses(lines):
        (tmp_path / "words.vec").write_text(lines)
        model = build_settings(vectors=str(tmp_path / "words.vec"), epochs=2)
        return GrimpImputer(model=model).fit(INCOMPLETE).model_.summary.loss_history

    assert compute_losses("1 2\ncat 0.5 -1\n") != compute_losses("1 2\nfox 0.5 -1\n")
    with pytest.raises(InputError, match=r"\.vec text format"):
        compute_losses("no header here\n")


def test_fit_rejects_a_paper_option_for_the_default_architecture():
    with pytest.raises(InputError, match="'head' is an option of 'architecture: paper'"):
        GrimpImputer(model={"head": "linear"}).fit(INCOMPLETE)
