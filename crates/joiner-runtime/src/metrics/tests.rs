//! The text that a scraper gets. The recorded series belong to the whole process, so each test uses its own names.

use joiner_engine::{Measure, Sample};

use super::*;

fn lines_of(page: Page, name: &str) -> Vec<String> {
    page.into_text().lines().filter(|line| line.contains(name)).map(Into::into).collect()
}

#[test]
fn label_values_stay_text_and_buckets_add_up() {
    for value in [0.25, 0.3, 99.0] {
        record(Sample::new(Measure::Histogram, "t", &[("a", "\"\\\n")], value));
    }
    let text = Page::default().into_text();
    for line in
        [r#"t_bucket{a="\"\\\n",le="0.25"} 1"#, r#"le="0.5"} 2"#, r#"le="+Inf"} 3"#, r#"t_sum{a="\"\\\n"} 99.55"#]
    {
        assert!(text.contains(line), "{line} is not in {text}");
    }
}

#[test]
fn a_counter_keeps_its_name_and_has_its_own_help() {
    let name = "joiner_orphans_terminated_total";
    record(Sample::new(Measure::Counter, name, &[], 2.0));
    let expected = [
        format!("# HELP {name} Instances that were terminated because no NodeClaim recorded them."),
        format!("# TYPE {name} counter"),
        format!("{name} 2"),
    ];
    assert_eq!(lines_of(Page::default(), name), expected);
}

#[test]
fn a_summary_has_the_quantiles_of_its_latest_values() {
    let name = "karpenter_pods_startup_duration_seconds";
    for value in 1..=1000 {
        record(Sample::new(Measure::Summary, name, &[], value.into()));
    }
    let lines: Vec<String> = lines_of(Page::default(), name).iter().map(|line| line.replace(name, "")).collect();
    let expected = [
        "# TYPE  summary",
        r#"{quantile="0"} 489"#,
        r#"{quantile="0.5"} 745"#,
        r#"{quantile="0.9"} 949"#,
        r#"{quantile="0.99"} 995"#,
        r#"{quantile="1"} 1000"#,
        "_sum 500500",
        "_count 1000",
    ];
    assert_eq!(lines[1..], expected);
}

#[test]
fn bucket_bounds_are_written_as_queries_name_them() {
    let name = "karpenter_nodes_lifetime_duration_seconds";
    record(Sample::new(Measure::Histogram, name, &[], 1000.0));
    let lines = lines_of(Page::default(), name);
    assert!(lines.contains(&format!(r#"{name}_bucket{{le="900"}} 0"#)));
    assert!(lines.contains(&format!(r#"{name}_bucket{{le="2592000"}} 1"#)));
}

#[test]
fn interleaved_gauges_stand_together_under_one_header_and_are_not_kept() {
    let names = ["karpenter_pods_state", "operator_nodeclaim_status_condition_count"];
    let mut page = Page::default();
    for index in 0..2 * BATCH_SIZE {
        for name in names {
            page.gauge(name, &[("name", &index.to_string())], 1.0);
        }
    }
    let text = page.into_text();
    for name in names {
        let series: String = (0..2 * BATCH_SIZE).map(|index| format!("{name}{{name=\"{index}\"}} 1\n")).collect();
        assert!(text.contains(&format!("# TYPE {name} gauge\n{series}")), "{text}");
        assert_eq!(text.matches(&format!("# HELP {name} ")).count(), 1);
        assert!(lines_of(Page::default(), name).is_empty());
    }
}
