//! Volumes that appear with a node, and those that go with a pod.

use joiner_api::csi::EBS_DRIVER;
use joiner_sim::{Action, NodeFaults};
use joiner_testkit::*;

use crate::*;

fn on_local_disks(instance_type: &str, replicas: usize) -> [Value; 3] {
    let db = stateful(deployment("db", replicas, "200m", "1Gi"), "nvme", "100Gi");
    [pool("default", &[types(&[instance_type])]), ready_made_class("nvme"), db]
}

#[test]
fn a_node_is_launched_for_each_local_volume_and_given_time_to_publish_it() {
    let run = settles(&on_local_disks("i4i.large", 2), vec![(20, crash(25)), (400, scale("db", 3))], 900);
    assert_eq!((run.0.figures.launches, run.end().running_pods), (3, 3));
}

#[test]
fn launches_slow_down_when_no_volume_appears() {
    let run = play(scenario(&on_local_disks("m5.large", 1), vec![], 3 * 3600));
    assert!(
        run.0.figures.launches <= 15 && run.said("no volume of StorageClass nvme appeared"),
        "{}",
        run.0.figures.launches
    );
    assert!(run.0.figures.moments.iter().all(|moment| moment.nodes <= 2));
}

#[test]
fn a_new_image_leaves_a_node_with_a_local_volume_where_it_is() {
    let run = play(scenario(&on_local_disks("i4i.large", 1), vec![(300, Action::NewImage)], 900));
    assert!(run.0.figures.launches == 1 && run.0.figures.evictions == 0 && run.said("has a local volume"));
}

#[test]
fn pods_with_ephemeral_volumes_are_moved_like_any_others() {
    for class in [storage_class("scratch", EBS_DRIVER), ready_made_class("scratch")] {
        let build = deployment("build", 2, "1500m", "1Gi").pod("volumes", scratch("scratch", "10Gi"));
        let run =
            settles(&[pool("default", &[types(&["m5d.large"])]), class, build], vec![(400, Action::NewImage)], 1500);
        assert_eq!((run.0.figures.launches, run.0.figures.evictions), (4, 2));
    }
}

#[test]
fn a_node_stays_if_its_replacement_publishes_no_volume() {
    let build = deployment("build", 1, "1500m", "1Gi").pod("volumes", scratch("scratch", "10Gi"));
    let documents = [pool("default", &[types(&["m5d.large"])]), ready_made_class("scratch"), build];
    let broken = Action::Nodes(NodeFaults { publish_no_disks: true, ..NodeFaults::default() });
    let run = play(scenario(&documents, vec![(300, broken), (400, Action::NewImage)], 1500));
    assert_eq!((run.0.figures.evictions, run.end().running_pods), (0, 1));
    assert!(run.said("no volume of StorageClass scratch appeared"));
}

#[test]
fn a_local_volume_keeps_its_node_through_a_restart_but_not_for_good() {
    let timeline = vec![(300, Action::NewImage), (600, scale("db", 0)), (900, scale("db", 1)), (1200, scale("db", 0))];
    let run = play(scenario(&on_local_disks("i4i.large", 1), timeline, 2400));
    assert_eq!((run.0.figures.launches, run.at(1100).running_pods, run.end().nodes), (1, 1, 0));
}

#[test]
fn nodes_without_a_volume_do_not_pile_up_where_none_is_ever_removed() {
    let [pool, class, db] = on_local_disks("m5.large", 1);
    let run = play(scenario(&[pool.with("/spec/disruption/consolidateAfter", "Never"), class, db], vec![], 26 * 3600));
    assert_eq!((run.at(23 * 3600).nodes, run.end().nodes), (2, 4));
}

#[test]
fn a_young_node_without_disks_is_not_waited_for() {
    let [_, class, db] = on_local_disks("i4i.large", 0);
    let documents =
        [pool("default", &[types(&["m5.large", "i4i.large"])]), class, db, deployment("web", 1, "200m", "1Gi")];
    let run = settles(&documents, vec![(20, scale("db", 1))], 600);
    assert!(run.times_of("launched nodeclaim")[1] < 35);
}
