"""CreateTags and DeleteTags: the lab's own for ENIs, and moto's for everything else."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from ipamd.lab.cloud.inventory import Inventory
from ipamd.lab.cloud.model import ApiError, Call, Document

Tags = Mapping[str, str]


def create_tags(inventory: Inventory, call: Call) -> Document:
    return _retag(inventory, call, lambda tags: with_tags(tags, call.params["Tags"]))


def delete_tags(inventory: Inventory, call: Call) -> Document:
    def is_deleted(key: str, value: str) -> bool:
        named = call.params.get("Tags")
        return not named or any(
            tag.get("Key") == key and tag.get("Value", value) == value for tag in named
        )

    return _retag(
        inventory, call, lambda tags: {k: v for k, v in tags.items() if not is_deleted(k, v)}
    )


def tags_at_creation(params: Document) -> list[Document]:
    for specification in params.get("TagSpecifications", []):
        if (kind := specification.get("ResourceType")) != "network-interface":
            raise ApiError.invalid(
                f"'{kind}' is not a valid taggable resource type for this operation."
            )
    return [tag for each in params.get("TagSpecifications", []) for tag in each.get("Tags", [])]


def with_tags(tags: Tags, added: list[Document]) -> Tags:
    new = {tag.get("Key", ""): tag.get("Value", "") for tag in added}
    if len(new) < len(added):
        raise ApiError.invalid("Duplicate tag key specified.")
    for key, value in new.items():
        if key.lower().startswith("aws:"):
            raise ApiError.invalid("Tag keys starting with 'aws:' are reserved.")
        if not 0 < len(key) <= 128 or len(value) > 256:
            raise ApiError.invalid(
                f"Tag '{key}': a key has 1 to 128 characters, and a value at most 256."
            )
    merged = {**tags, **new}
    if len(merged) > 50:
        raise ApiError("TagLimitExceeded", "A resource can have at most 50 tags.")
    return merged


def _retag(inventory: Inventory, call: Call, change: Callable[[Tags], Tags]) -> Document:
    ids = call.params["Resources"]
    enis = [inventory.eni(each) for each in ids if each.startswith("eni-")]
    changed = [replace(eni, tags=change(eni.tags)) for eni in enis]
    if others := [each for each in ids if not each.startswith("eni-")]:
        inventory.account.call(call.action, {**call.params, "Resources": others})
    for eni in changed:
        inventory.put(eni)
    return {}
