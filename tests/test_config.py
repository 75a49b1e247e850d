from ipaddress import IPv4Network

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ipamd import config
from ipamd.errors import SettingsError


@pytest.mark.parametrize(
    ("name", "clean", "typed"),
    [
        ("ENABLE_PREFIX_DELEGATION", "true", ["True", "TRUE", "1", " true\n", '"true"', "yes"]),
        ("AWS_VPC_CNI_NODE_PORT_SUPPORT", "false", ["False", "0", "'false' "]),
        ("WARM_IP_TARGET", "5", [" 5 ", '"5"', "+5", "05", "5.0"]),
        ("WARM_IP_TARGET", "", [" ", '""']),
        ("AWS_VPC_K8S_CNI_CONNMARK", "256", ["0x100", "0X100"]),
        ("AWS_VPC_K8S_CNI_LOGLEVEL", "WARNING", ["warn", "Warn"]),
        ("AWS_VPC_K8S_CNI_RANDOMIZESNAT", "none", ["None"]),
        (
            "AWS_VPC_K8S_CNI_EXCLUDE_SNAT_CIDRS",
            "10.1.0.0/16,1.1.1.1/32",
            [" 10.1.0.0/16 , 1.1.1.1/32,", "10.1.0.0/16\n1.1.1.1", "10.1.2.3/16,,1.1.1.1,fd00::/8"],
        ),
    ],
)
def test_values_mean_what_they_look_like(name, clean, typed):
    for value in typed:
        assert config.load({name: value}) == config.load({name: clean}), value


def test_values_arrive_typed():
    settings = config.load({"AWS_EXTERNAL_SERVICE_CIDRS": "10.1.0.0/16", "AWS_VPC_ENI_MTU": "1500"})
    assert settings.external_service_cidrs == (IPv4Network("10.1.0.0/16"),)
    assert settings.pod_mtu == 1500


@pytest.mark.parametrize(
    ("name", "value", "allowed"),
    [
        ("WARM_ENI_TARGET", "-1", "from 0"),
        ("POD_MTU", "9002", "576 to 9001"),
        ("AWS_VPC_K8S_CNI_VETHPREFIX", "eth", "1 to 4"),
        ("AWS_VPC_K8S_CNI_VETHPREFIX", "a -j", "1 to 4"),
        ("AWS_VPC_K8S_CNI_CONNMARK", "0", "other than 0"),
        ("AWS_VPC_K8S_CNI_EXCLUDE_SNAT_CIDRS", "10.0.0.0/33", "CIDRs"),
        ("ADDITIONAL_ENI_TAGS", "team=web", "JSON object"),
        ("IP_COOLDOWN_PERIOD", "nan", "seconds"),
        ("POD_SECURITY_GROUP_ENFORCING_MODE", "lax", "strict or standard"),
    ],
)
def test_a_wrong_value_is_refused_with_its_name_and_what_is_allowed(name, value, allowed):
    with pytest.raises(SettingsError) as refusal:
        config.load({name: value})
    assert f"{name} is {value!r}" in str(refusal.value)
    assert allowed in str(refusal.value)


def test_every_wrong_setting_is_named_at_once():
    with pytest.raises(SettingsError, match=r"(?s)WARM_IP_TARGET.*MAX_ENI"):
        config.load({"WARM_IP_TARGET": "x", "MAX_ENI": "y"})


def test_a_pod_mtu_above_the_enis_is_refused():
    with pytest.raises(SettingsError, match="AWS_VPC_ENI_MTU, which is 1500"):
        config.load({"POD_MTU": "9001", "AWS_VPC_ENI_MTU": "1500"})


@given(st.sampled_from(list(config.FIELDS)), st.text())
def test_any_value_is_taken_or_refused_by_name(name, value):
    try:
        config.load({name: value})
    except SettingsError as refusal:
        message = str(refusal)
    else:
        return
    assert name in message


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("WARM_IP_TRAGET", "WARM_IP_TARGET"),
        ("MIN_IP_TARGET", "MINIMUM_IP_TARGET"),
        ("WARM_TARGET_IP", "WARM_IP_TARGET"),
        ("ENABLE_IPV6", "ENABLE_IPv6"),
        ("enable-prefix-deligation", "ENABLE_PREFIX_DELEGATION"),
        ("AWS_VPC_K8S_CNI_EXTERNAL_SNAT", "AWS_VPC_K8S_CNI_EXTERNALSNAT"),
        ("DISABLE_TCP_EARLY_DEMUXX", "DISABLE_TCP_EARLY_DEMUX"),
        ("MAX_ENIS", "MAX_ENI"),
    ],
)
def test_a_misspelling_of_any_setting_gets_a_warning(typed, meant):
    assert config.misspelt({typed: "1"}) == [f"{typed!r} is not a setting; did you mean {meant}?"]


def test_what_else_a_pod_has_in_its_environment_gets_no_warning():
    names = """PATH HOME HOSTNAME LANG TERM HTTPS_PROXY NO_PROXY VPC_ID MY_POD_NAME NODE_NAME
        KUBERNETES_PORT KUBERNETES_SERVICE_PORT_HTTPS KUBERNETES_PORT_443_TCP_PORT AWS_REGION
        AWS_DEFAULT_REGION AWS_ROLE_ARN AWS_WEB_IDENTITY_TOKEN_FILE AWS_STS_REGIONAL_ENDPOINTS
        AWS_CONTAINER_CREDENTIALS_FULL_URI AWS_ENDPOINT_URL_EC2 AWS_USE_DUALSTACK_ENDPOINT
        AWS_EC2_METADATA_SERVICE_ENDPOINT_MODE AWS_EC2_METADATA_DISABLED AWS_CA_BUNDLE"""
    assert config.misspelt(dict.fromkeys([*names.split(), *config.WITHOUT_EFFECT], "1")) == []


def test_each_refused_setting_is_set_aside_until_the_rest_fit_together():
    given = {"MAX_ENI": "x", "POD_MTU": "9001", "AWS_VPC_ENI_MTU": "1500", "WARM_IP_TARGET": "2"}
    accepted, refused = config.without_refused(given)
    assert accepted == {"AWS_VPC_ENI_MTU": "1500", "WARM_IP_TARGET": "2"}
    assert list(refused) == ["MAX_ENI", "POD_MTU"]


def test_a_misspelt_name_gets_the_nearest():
    [warning] = config.misspelt({"IPAMD_ADD_TIMOUT": "5", "HOME": "/", "IPAMD_LOG_FORMAT": "json"})
    assert "did you mean IPAMD_ADD_TIMEOUT" in warning


def test_a_value_that_is_not_utf_8_is_refused_by_name():
    with pytest.raises(SettingsError, match=r"AWS_VPC_K8S_CNI_CONNMARK is .* not UTF-8"):
        config.load({"AWS_VPC_K8S_CNI_CONNMARK": b"0\x88".decode(errors="surrogateescape")})
