//! A plan, as a page.

use super::forecast::{Bill, Forecast};
use super::text;
use crate::report::{Page, Point};

pub fn of(forecast: &Forecast) -> Page {
    let point = |label: String, bill: Bill| Point { label, usd_per_hour: bill.usd_per_hour, nodes: bill.nodes };
    let mut bill = forecast.before.with(forecast.nodes.len(), 0, forecast.usd_per_hour);
    let mut points = vec![point("now".into(), forecast.before)];
    points.extend((!forecast.nodes.is_empty()).then(|| point("launches".into(), bill)));
    for (number, step) in (1..).zip(forecast.consolidation.iter().flat_map(|each| &each.moves)) {
        bill = bill.after(step);
        points.push(point(format!("move {number}"), bill));
    }
    Page {
        title: "Plan",
        summary: text::comparison(forecast).into_iter().chain(text::refusals(forecast)).collect(),
        points,
        packing_title: "New nodes, and existing ones before any move".into(),
        tiles: forecast.tiles.clone(),
        decision_header: &text::CHANGE_HEADER,
        decisions: text::changes(forecast),
        notes: text::footnotes(forecast),
    }
}
