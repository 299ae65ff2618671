//! Writes a [`Check`] for a terminal, or as Markdown for a comment on a pull request.

use super::changes::{Action, Change};
use super::{Check, Outcome, Verdict};
use crate::output::{
    HOURS_PER_MONTH, Line, Tone, counted, one_line, paragraphs, signed, some_of, table, warning_lines,
};

const HEADER: [&str; 6] = ["ONCE SETTLED", "NODES", "PODS", "PENDING", "EVICTIONS", "$/MONTH"];
const MAX_CHANGES_SHOWN: usize = 20;

fn headline(check: &Check) -> String {
    match check.verdict {
        Verdict::NoEffect if check.warnings.is_empty() => "No effect on nodes or on the bill.".into(),
        Verdict::NoEffect => "No effect on nodes or on the bill, in what could be read.".into(),
        Verdict::Changes if !check.unchecked.is_empty() => format!(
            "Part of this change was not checked: {}. By the rest, the bill changes by {} a month.",
            some_of(&check.unchecked),
            signed(check.usd_per_month_change)
        ),
        Verdict::Changes => {
            format!("Nothing breaks. Once settled, the bill changes by {} a month.", signed(check.usd_per_month_change))
        }
        Verdict::Breakage => format!("This change is not safe: it has {}.", counted(check.breakage.len(), "breakage")),
    }
}

fn rows(check: &Check) -> [Vec<String>; 2] {
    let row = |name: &str, outcome @ Outcome { settled, pods, .. }: &Outcome| {
        let counts =
            [settled.bill.nodes, *pods, settled.pending_pods, settled.evictions].map(|count| count.to_string());
        [name.into()].into_iter().chain(counts).chain([format!("{:.2}", outcome.usd_per_month())]).collect()
    };
    [row("base", &check.base), row("head", &check.head)]
}

fn change_lines(check: &Check) -> Vec<String> {
    let describe = |Change { action, kind, name }: &Change| match action {
        Action::Added => format!("{kind} {name} is added"),
        Action::Changed => format!("{kind} {name} is changed"),
        Action::Deleted => format!("{kind} {name} is deleted"),
    };
    let mut changes: Vec<&Change> = check.changes.iter().collect();
    changes.sort_by_key(|change| change.action != Action::Deleted);
    let mut lines: Vec<String> = changes.into_iter().take(MAX_CHANGES_SHOWN).map(describe).collect();
    if check.changes.len() > MAX_CHANGES_SHOWN {
        lines.push(format!("and {} more", check.changes.len() - MAX_CHANGES_SHOWN));
    }
    lines
}

fn remarks(check: &Check) -> Vec<String> {
    let mut remarks = check.effects.clone();
    if let Some(most) = check.head.at_most.filter(|_| check.head.at_most != check.base.at_most) {
        let old = check.base.at_most.map_or(check.base.fresh_usd_per_hour, |most| most.usd_per_hour);
        remarks.push(format!(
            "With every autoscaler at its most, it would change by {} a month, and {} would get no node.",
            signed((most.usd_per_hour - old) * HOURS_PER_MONTH),
            counted(most.unplaced_pods, "pod")
        ));
    }
    if !check.drifted.is_empty() {
        remarks.push(format!("It makes {} drift: {}.", counted(check.drifted.len(), "node"), some_of(&check.drifted)));
    }
    let fresh = (check.head.fresh_usd_per_hour - check.base.fresh_usd_per_hour) * HOURS_PER_MONTH;
    if check.verdict == Verdict::Changes && (fresh - check.usd_per_month_change).abs() >= 0.01 {
        remarks.push(format!(
            "With every node launched anew and every CronJob running, it would change by {} a month.",
            signed(fresh)
        ));
    }
    if !check.base.settled.is_final || !check.head.settled.is_final {
        remarks
            .push("There were still moves after the last round that was tried, so the bill may fall further.".into());
    }
    remarks.extend(check.notes.iter().cloned());
    remarks.push(check.prices.note(true));
    remarks
}

pub fn render(check: &Check) -> Vec<Line> {
    let mut top = vec![Line::new(Tone::Heading, headline(check))];
    top.extend(check.breakage.iter().map(|each| Line::new(Tone::Bad, format!("Breakage: {}", each.message))));
    top.extend(warning_lines(&check.warnings));
    let plain = |lines: Vec<String>| lines.into_iter().map(Line::plain).collect();
    paragraphs([top, plain(change_lines(check)), table(&HEADER, rows(check)), plain(remarks(check))])
}

/// A name in a pull request must not become a link, an image, a mention or a formula in the comment.
fn escaped(text: &str) -> String {
    let escape = |character: char| match character {
        '\\' | '`' | '*' | '_' | '[' | ']' | '<' | '>' | '|' | '~' | '$' | '&' => format!("\\{character}"),
        '@' | '#' => format!("{character}&#8203;"),
        _ => character.into(),
    };
    one_line(text).chars().map(escape).collect::<String>().replace("://", ":&#8203;//").replace("www.", "www&#8203;.")
}

pub fn markdown(check: &Check) -> String {
    let list = |prefix: &str, items: Vec<String>| {
        items.iter().map(|item| format!("- {prefix}{}\n", escaped(item))).collect::<String>()
    };
    let row = |cells: &[&str]| format!("| {} |\n", cells.join(" | "));
    let mut figures = row(&["Once settled", "Nodes", "Pods", "Pending", "Evictions", "Dollars a month"])
        + &row(&["---"; HEADER.len()]);
    for cells in rows(check) {
        figures += &row(&cells.iter().map(String::as_str).collect::<Vec<_>>());
    }
    let parts = [
        format!("### Joiner: {}\n", escaped(&headline(check))),
        list("**Breakage:** ", check.breakage.iter().map(|each| each.message.clone()).collect())
            + &list("**Warning:** ", check.warnings.clone()),
        figures,
        list("", change_lines(check)),
        escaped(&remarks(check).join(" ")),
    ];
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n")
}
