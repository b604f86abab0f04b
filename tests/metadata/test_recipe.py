"""Finding and decoding recipes."""

from pathlib import Path

import pytest

from edgefer.errors import InputError
from edgefer.metadata.architectures import ARCHITECTURES
from edgefer.metadata.recipe import find_recipe, list_bundled_recipes, load_recipe
from support.helpers import write_tree

SCHEDULE = "[training]\nsteps = 2\nbatch_size = 4\nlearning_rate = 1\nweight_decay = 0\n"


def decode_recipe(tables):
    Path("recipe.toml").write_text(f'model = "nano"\n{tables}')
    return load_recipe(Path("recipe.toml"))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_architecture_has_a_training_recipe(name):
    recipe = find_recipe(name).load()
    assert recipe.model == name
    assert recipe.training is not None


@pytest.mark.parametrize("name", ["finetune", "finetune.toml", "export/finetune.toml"])
def test_bundled_recipe_is_found_from_any_directory_unless_a_file_has_its_name(name):
    Path("finetune").mkdir()  # An output directory, for example.
    assert find_recipe(name).load().classes.start_from == "nano"
    write_tree(Path(), {str(Path(name).with_suffix(".toml")): 'model = "pico"'})
    assert find_recipe(name).load().model == "pico"


@pytest.mark.parametrize("name", ["missing", "other/finetune.toml", "finetune.yaml", ".", ""])
def test_missing_recipe_error_lists_bundled_recipes(name):
    with pytest.raises(InputError, match=r"There is no recipe .* finetune, "):
        find_recipe(name)


def test_paths_in_a_users_recipe_are_relative_to_its_directory():
    write_tree(Path("mine"), {"nano.toml": 'model = "nano"'})
    assert find_recipe("mine/nano.toml").resolve_path("teacher.pt") == Path("mine/teacher.pt")


@pytest.mark.parametrize("name", list_bundled_recipes())
def test_bundled_recipe_reads_only_checkpoints_that_other_recipes_write_under_runs(name):
    recipe_file = find_recipe(name)
    classes = recipe_file.load().classes
    checkpoints = {Path("runs", other, f"{other}.pt") for other in list_bundled_recipes() if other != name}
    for reference in {classes.start_from, *classes.teacher_names} - {None, "nano"}:
        assert recipe_file.resolve_path(reference) in checkpoints


@pytest.mark.parametrize("name", ["nano", "trivit", "litefer"])
def test_base_recipe_needs_no_other_checkpoint(name):
    classes = find_recipe(name).load().classes
    assert not classes.teacher_names
    assert not classes.start_from


def test_american_and_british_spellings_are_equivalent():
    american = decode_recipe(f'{SCHEDULE}optimizer = "sgd"\n[description]\ncolor = "gray"')
    assert american == decode_recipe(f'{SCHEDULE}optimiser = "sgd"\n[description]\ncolour = "grey"')
    assert american.training.optimiser == "sgd"


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        (f'{SCHEDULE}optimizer = "sgd"\noptimiser = "muon"', "both optimizer and optimiser"),
        (f"{SCHEDULE}sam_radius = nan", "sam_radius must be at least 0, got nan"),
        ("[classes]\nfold = 5", "fold must be from 0 to 4, got 5"),
        ('[classes]\npool = "pool.pt"\nteacher = [""]', "pool requires a teacher"),
        ("training = 3", "Expected `object"),
    ],
)
def test_invalid_recipe_error_names_the_key(tables, message):
    with pytest.raises(InputError, match=message):
        decode_recipe(tables)
