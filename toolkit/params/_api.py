"""What the toolkit's other packages may use of `params`, beside its public names."""

from toolkit.params._calls import building_path, check
from toolkit.params._code import import_config, is_config, output_overrides, variants_in
from toolkit.params._formats._assembly import tree_of, write_back
from toolkit.params._formats._config_files import split_config
from toolkit.params._formats._saving import fill_unsaved, save_what_can_be, secrets_of, unsaved_keys
from toolkit.params._modules import add_working_folder
from toolkit.params._override import hint_for, restore_words, with_pluses
from toolkit.params._spelling import told_apart
from toolkit.params._views import (
    Setting,
    changed_settings,
    check_file,
    describe_settings,
    diff,
    list_settings,
)
