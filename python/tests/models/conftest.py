import functools

import pytest
from samples import plain_model


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Gives a family's plain model and its folder, neither of which a test may change."""

    @functools.cache
    def save(family):
        model, folder = plain_model(family), tmp_path_factory.mktemp(family)
        model.save_pretrained(folder)
        return model, folder

    return save
