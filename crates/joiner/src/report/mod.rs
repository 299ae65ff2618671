//! Writes the HTML page of `--report`, which needs no other file and runs no script. `plan` and `simulate` each fill a
//! [`Page`], and `tiles` draws its nodes.

mod tiles;

use std::path::Path;

use anyhow::Context;

pub use self::tiles::Tile;
use crate::output::printable;

pub struct Point {
    pub label: String,
    pub usd_per_hour: f64,
    pub nodes: usize,
    pub pending_pods: usize,
}

/// Values at even steps. A second series is drawn as a line over the first.
pub struct Chart<'a> {
    pub title: &'a str,
    pub labels: Vec<&'a str>,
    pub area: Vec<f64>,
    pub line: Vec<f64>,
}

pub struct Page {
    pub title: &'static str,
    pub warnings: Vec<String>,
    pub summary: Vec<String>,
    /// The charts draw these at even steps.
    pub points: Vec<Point>,
    pub packing_title: String,
    pub tiles: Vec<Tile>,
    pub decision_header: &'static [&'static str],
    pub decisions: Vec<Vec<String>>,
    pub notes: Vec<String>,
}

pub fn escaped(text: &str) -> String {
    printable(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

pub fn each_in<T: AsRef<str>>(tag: &str, texts: &[T]) -> String {
    texts.iter().map(|text| format!("<{tag}>{}</{tag}>", escaped(text.as_ref()))).collect()
}

/// Returns the smallest round number that is at least `value`, for the top of a chart.
fn round_up(value: f64) -> f64 {
    let power = 10f64.powf(value.max(1e-3).log10().floor());
    [1.0, 1.2, 1.6, 2.0, 3.0, 4.0, 6.0, 8.0]
        .into_iter()
        .map(|step| step * power)
        .find(|top| *top >= value)
        .unwrap_or(10.0 * power)
}

impl Chart<'_> {
    pub fn html(&self) -> String {
        const LEFT: f64 = 44.0;
        const WIDTH: f64 = 470.0;
        const BOTTOM: f64 = 150.0;
        const HEIGHT: f64 = 140.0;
        const MAX_LABELS: usize = 6;
        let top = round_up(self.area.iter().chain(&self.line).copied().fold(0.0, f64::max));
        let step = WIDTH / self.labels.len().max(1) as f64;
        let y = |amount: f64| BOTTOM - HEIGHT * amount / top;
        let mut svg = String::new();
        for amount in [0.0, top / 2.0, top] {
            let level = y(amount);
            let label = crate::output::rounded(amount);
            svg += &format!(
                "<path class=\"grid\" d=\"M{LEFT} {level}h{WIDTH}\"/><text x=\"38\" y=\"{}\" text-anchor=\"end\">{label}</text>",
                level + 4.0
            );
        }
        let stride = self.labels.len().div_ceil(MAX_LABELS).max(1);
        for (index, label) in self.labels.iter().enumerate().skip(stride - 1).step_by(stride) {
            let x = LEFT + step * (index as f64 + 0.5);
            svg += &format!("<text x=\"{x:.1}\" y=\"168\" text-anchor=\"middle\">{}</text>", escaped(label));
        }
        let outline =
            |values: &[f64]| values.iter().map(|value| format!("V{:.1}h{step:.3}", y(*value))).collect::<String>();
        svg += &format!("<path class=\"area\" d=\"M{LEFT} {BOTTOM}{}V{BOTTOM}\"/>", outline(&self.area));
        if let Some(first) = self.line.first() {
            svg += &format!("<path class=\"line\" d=\"M{LEFT} {:.1}{}\"/>", y(*first), outline(&self.line));
        }
        let title = escaped(self.title);
        format!(
            "<section><h2>{title}</h2><svg viewBox=\"0 0 540 174\" role=\"img\" aria-label=\"{title}\">{svg}</svg></section>\n"
        )
    }
}

pub fn table(header: &[&str], rows: &[Vec<String>]) -> String {
    let rows: String = rows.iter().map(|row| format!("<tr>{}</tr>\n", each_in("td", row))).collect();
    format!("<table><tr>{}</tr>\n{rows}</table>", each_in("th", header))
}

/// Writes a page around `body`, which is HTML.
pub fn write_page(path: &Path, title: &str, warnings: &[String], body: &str, notes: &[String]) -> anyhow::Result<()> {
    let html = format!(
        r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Joiner: {title}</title>
<style>{style}</style>
<h1>Joiner: {title}</h1>
<div class="warnings">{warnings}</div>
{body}
<footer>{notes}</footer>
</html>
"#,
        style = include_str!("style.css"),
        warnings = each_in("p", warnings),
        notes = each_in("p", notes),
    );
    std::fs::write(path, html).with_context(|| format!("cannot write {}", path.display()))
}

impl Page {
    fn chart(&self, title: &str, value: fn(&Point) -> f64) -> String {
        let labels = self.points.iter().map(|point| point.label.as_str()).collect();
        Chart { title, labels, area: self.points.iter().map(value).collect(), line: Vec::new() }.html()
    }

    pub fn write(&self, path: &Path) -> anyhow::Result<()> {
        let mut charts = self.chart("Dollars an hour", |point| point.usd_per_hour);
        charts += &self.chart("Nodes", |point| point.nodes as f64);
        if self.points.iter().any(|point| point.pending_pods > 0) {
            charts += &self.chart("Pending pods", |point| point.pending_pods as f64);
        }
        let body = format!(
            "{}\n<div class=\"charts\">{charts}</div>\n<h2>{}</h2>\n{}\n<h2>Decisions</h2>\n{}",
            each_in("p", &self.summary),
            escaped(&self.packing_title),
            tiles::html(&self.tiles),
            table(self.decision_header, &self.decisions),
        );
        write_page(path, self.title, &self.warnings, &body, &self.notes)
    }
}
