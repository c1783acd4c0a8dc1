"""The quick set: most of the table, once each. `python -m tests.faults.soak` runs all of it, many times."""

from collections import Counter

import pytest

from tests.faults.soak import deal
from tests.faults.table import FAULTS, suffer
from tests.faults.trial import Setup, trial_on

QUICK = {
    "kills": (
        Setup(shards=1, workers=2, project=True),
        "change_the_project kill_while_ingesting kill_while_closing kill_while_staging_a_checkpoint "
        "kill_while_folding_a_checkpoint kill_while_recovering recreate_outcomes",
    ),
    "membership": (
        Setup(shards=2, workers=2),
        "freeze_while_closing join_mid_close leave_mid_close worker_with_another_caliper "
        "worker_with_another_fixed_setting partitions_break_the_shards",
    ),
    "redis": (
        Setup(shards=1, workers=1),
        "restart_redis empty_redis restore_an_old_backup fill_redis hang_redis unread_input_ages_out",
    ),
    "cluster and upstream": (
        Setup(redis_nodes=3, shards=4, workers=1, project=True),
        "empty_one_cluster_node change_the_project upstream_aborts "
        "upstream_stays_open_across_a_boundary add_partitions",
    ),
    "snapshots": (
        Setup(shards=2, workers=1, project=True),
        "change_the_project kill_while_writing_a_snapshot change_the_project "
        "switch_off_and_on delete_snapshots_and_history old_input_ages_out_and_redis_is_lost",
    ),
    "broker and network": (
        Setup(brokers=1, shards=2, workers=1, relays=1, proxied=True),
        "restart_the_broker reset_worker_to_kafka reset_while_asking_for_offsets kill_the_broker",
    ),
    "sentinel": (Setup(redis_nodes=2, shards=1, workers=1), "sentinel_fails_over"),
}


@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", QUICK)
def test_faults_change_nothing(name, servers, tmp_path):
    setup, faults = QUICK[name]
    with trial_on(setup, servers.bootstrap, tmp_path, seed=list(QUICK).index(name)) as trial:
        suffer(trial, faults.split())


def test_the_soak_deals_every_fault_and_repeats_by_seed():
    rounds = deal(seed=1, count=200)
    dealt = Counter(name for _, names in rounds for name in names)
    assert dealt.keys() == FAULTS.keys() and dealt.total() >= 200
    assert {setup.shards for setup, _ in rounds} == {1, 2, 4}
    assert rounds == deal(seed=1, count=200) != deal(seed=2, count=200)
