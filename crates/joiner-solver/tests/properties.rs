//! Seeded random cases, judged by code that shares nothing with the solver.

use joiner_check::{Filters, candidates, judge};
use joiner_model::{Placement, Resources, Snapshot};
use joiner_solver::{Options, lower_bound, solve};
use joiner_testkit::*;

fn cases() -> impl Iterator<Item = (u64, Snapshot)> {
    let catalog = catalog(|name| CASE_TYPES.contains(&name));
    let count = std::env::var("JOINER_CASES").map_or(1500, |text| text.parse().unwrap());
    (0..count).map(move |seed| (seed, joiner_testkit::snapshot_of(&manifests(&random_case(seed)), |_| catalog.clone())))
}

#[test]
fn every_plan_can_be_bound_and_every_refusal_is_right() {
    let mut placed = 0;
    let mut refused = 0;
    let mut wrong = Vec::new();
    for (seed, snapshot) in cases() {
        let plan = solve(&snapshot, Options::default());
        assert_eq!(plan, solve(&snapshot, Options::default()), "seed {seed} is not repeatable");
        let hosts = judge(&snapshot, &plan).unwrap_or_else(|problem| panic!("seed {seed}: {problem}"));
        assert!(lower_bound(&snapshot, Options::default(), &plan) <= plan.price() + 1e-6, "seed {seed}");
        placed += plan.order.len();
        for (pod, _) in
            snapshot.pods.iter().zip(&plan.placements).filter(|(_, place)| matches!(place, Placement::Refused(_)))
        {
            refused += 1;
            let accepts = |host: &joiner_model::Host| {
                Filters::new(&snapshot, pod, hosts.iter().chain([host])).objection(host).is_none()
            };
            if let Some(host) = candidates(&snapshot, &plan).into_iter().find(accepts) {
                wrong.push(format!(
                    "seed {seed}: {} fits {:?}",
                    pod.key, host.labels["node.kubernetes.io/instance-type"]
                ));
            }
        }
    }
    assert!(wrong.is_empty(), "{} of {refused} refusals are wrong: {wrong:#?}", wrong.len());
    assert!(placed > 2 * refused && refused > 100, "the cases are lopsided: {placed} placed, {refused} refused");
}

/// The cheapest way to split the pods into nodes, over every split.
fn optimum(snapshot: &Snapshot) -> f64 {
    let pool = &snapshot.pools[0];
    let all = (1 << snapshot.pods.len()) - 1;
    let mut offerings: Vec<usize> = pool.available.ones().collect();
    offerings.sort_by(|a, b| pool.catalog.offerings[*a].price.total_cmp(&pool.catalog.offerings[*b].price));
    let one_node = |set: usize| {
        let members = snapshot.pods.iter().enumerate().filter(|(index, _)| set >> index & 1 == 1).map(|(_, pod)| pod);
        let requests: Resources = members.chain(&snapshot.daemons).map(|pod| &pod.spec.requests).sum();
        let cheapest = offerings.iter().find(|id| requests.fits_in(&pool.catalog.instance_type(**id).allocatable));
        cheapest.map_or(f64::INFINITY, |id| pool.catalog.offerings[*id].price)
    };
    let costs: Vec<f64> = (0..=all).map(one_node).collect();
    let mut best = vec![0.0; all + 1];
    for set in 1..=all {
        best[set] = (1..=set)
            .filter(|part| part & set == *part)
            .map(|part| costs[part] + best[set ^ part])
            .fold(f64::INFINITY, f64::min);
    }
    best[all]
}

#[test]
fn small_plans_are_close_to_the_exact_optimum() {
    let mut excesses = Vec::new();
    for seed in 0..120 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let pod = |index| {
            deployment(
                &format!("p{index}"),
                1,
                &format!("{}m", rng.usize(1..40) * 100),
                &format!("{}Mi", 256 << rng.u32(..7)),
            )
        };
        let pods = (0..2 + seed % 8).map(pod);
        let snapshot =
            snapshot(&pods.chain([general_pool(&[]), daemon_set("agent", "200m", "256Mi")]).collect::<Vec<_>>());
        let plan = solve(&snapshot, Options::default());
        let best = optimum(&snapshot);
        judge(&snapshot, &plan).unwrap();
        assert!(
            lower_bound(&snapshot, Options::default(), &plan) <= best + 1e-6 && best <= plan.price() + 1e-9,
            "seed {seed}"
        );
        excesses.push(plan.price() / best - 1.0);
    }
    let mean = excesses.iter().sum::<f64>() / excesses.len() as f64;
    let worst = excesses.iter().copied().fold(0.0, f64::max);
    println!("above the optimum: {:.2}% on average, {:.2}% at worst", 100.0 * mean, 100.0 * worst);
    assert!(mean < 0.02);
}

/// The bound knows nothing of spreads, nor of the room that is kept spare for them.
#[test]
fn large_plans_are_sound_and_close_to_their_bound() {
    for (name, workload, most) in [
        ("services", workloads::services(600), 1.06),
        ("topology", workloads::topology(400), 1.25),
        ("unique", workloads::unique(400), 1.05),
    ] {
        let snapshot = snapshot(&[workload, vec![general_pool(&[])]].concat());
        let plan = solve(&snapshot, Options::default());
        judge(&snapshot, &plan).unwrap();
        let ratio = plan.price() / lower_bound(&snapshot, Options::default(), &plan);
        assert!(plan.refusals.is_empty() && ratio < most, "{name}: {ratio} times the bound, {:?}", plan.refusals);
    }
}
