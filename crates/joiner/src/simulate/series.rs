//! Reads replica counts over time, from CSV or from the JSON that Prometheus answers a range query with.

use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use joiner_api::Time;
use serde_json::Value;

use super::times;
use crate::input::Source;

const MAX_SAMPLES: usize = 2_000_000;
/// The labels that name a workload in the usual metrics, with the most telling first.
const NAME_LABELS: [&str; 7] =
    ["deployment", "statefulset", "rollout", "workload", "replicaset", "horizontalpodautoscaler", "job_name"];

/// The replicas of one workload.
pub struct Series {
    /// A workload's name, perhaps with its namespace. It is empty if the file does not say.
    pub name: String,
    pub samples: Vec<(Duration, usize)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Moment {
    /// A time since the series began.
    Offset(Duration),
    Date(Time),
}

type Samples = Vec<(Moment, usize)>;

/// Seconds since 1970 have ten digits, and milliseconds thirteen. A smaller number counts whole seconds from the start;
/// with a fraction, it is more likely a spreadsheet's count of days.
fn moment_of_number(number: f64) -> Option<Moment> {
    match number {
        ..1e9 => Duration::try_from_secs_f64(number).ok().filter(|_| number.fract() == 0.0).map(Moment::Offset),
        ..1e11 => Some(Moment::Date(Time((number * 1000.0) as i64))),
        ..1e14 => Some(Moment::Date(Time(number as i64))),
        _ => None,
    }
}

fn moment(text: &str) -> Option<Moment> {
    // A date with no offset is taken to be in UTC, since only the differences count.
    let date = || Time::parse(text).or_else(|| Time::parse(&format!("{text}Z"))).map(Moment::Date);
    text.parse().ok().and_then(moment_of_number).or_else(|| times::parse(text).map(Moment::Offset)).or_else(date)
}

/// An average over time need not be whole, and is rounded up.
fn replicas(text: &str) -> Option<usize> {
    text.parse::<f64>()
        .ok()
        .filter(|count| (0.0..=f64::from(u16::MAX)).contains(count))
        .map(|count| count.ceil() as usize)
}

fn is_gap(text: &str) -> bool {
    ["", "NaN", "null", "undefined"].contains(&text)
}

fn read_csv(text: &str) -> anyhow::Result<Vec<(String, Samples)>> {
    // Spreadsheets write semicolons in some countries, and Grafana names its separator for Excel on a line of its own.
    let is_content = |line: &&str| !line.trim().is_empty() && !line.starts_with("sep=");
    let header = text.lines().find(is_content).unwrap_or_default();
    let separator = header.bytes().find(|byte| b",;\t".contains(byte)).unwrap_or(b',');
    let mut reader = csv::ReaderBuilder::new()
        .delimiter(separator)
        .has_headers(false)
        .flexible(true)
        .trim(csv::Trim::All)
        .from_reader(text.as_bytes());
    let mut columns: Vec<(String, Samples)> = Vec::new();
    let (mut count, mut time_column) = (0, 0);
    for row in reader.records() {
        let row = row?;
        let line = row.position().map_or(0, csv::Position::line);
        if row.iter().all(str::is_empty) || row[0].starts_with("sep=") {
            continue;
        }
        if columns.is_empty() {
            let is_time = |name: &str| ["time", "timestamp", "date"].contains(&name.to_lowercase().as_str());
            time_column = row.iter().position(is_time).unwrap_or(0);
        }
        let time = row.get(time_column).unwrap_or_default();
        let cells = || row.iter().enumerate().filter(|(index, _)| *index != time_column).map(|(_, cell)| cell);
        if columns.is_empty() {
            ensure!(
                row.len() > 1 && moment(time).is_none(),
                "line {line}: begin with a header such as `time,web,shop/api`"
            );
            columns = cells().map(|name| (name.into(), Vec::new())).collect();
            continue;
        }
        let at = moment(time).with_context(|| {
            format!("line {line}: {time:?} is no time; {}, or as a date such as 2026-01-05 09:30:00", times::HINT)
        })?;
        ensure!(
            row.iter().skip(columns.len() + 1).all(str::is_empty),
            "line {line}: it has more cells than the header; name each column"
        );
        for ((name, samples), cell) in columns.iter_mut().zip(cells()).filter(|(_, cell)| !is_gap(cell)) {
            let number = if separator == b',' { cell.into() } else { cell.replace(',', ".") };
            samples.push((
                at,
                replicas(&number).with_context(|| {
                    format!("line {line}, {name}: {cell:?} is no number from 0 to {}; correct it", u16::MAX)
                })?,
            ));
            count += 1;
        }
        ensure!(count <= MAX_SAMPLES, "it has over {MAX_SAMPLES} counts; use a longer step");
    }
    Ok(columns)
}

fn read_prometheus(text: &str) -> anyhow::Result<Vec<(String, Samples)>> {
    let answer: Value = serde_json::from_str(text)
        .map_err(|error| anyhow!("this is not valid JSON: {error}; save the query's answer again"))?;
    if answer["status"] == "error" {
        bail!("the query failed: {}; correct it, and save its answer again", answer["error"]);
    }
    let results = answer["data"]["result"].as_array().filter(|_| answer["data"]["resultType"] == "matrix");
    let results = results.context("data.resultType is not matrix; save the answer of /api/v1/query_range")?;
    let mut all = Vec::new();
    let mut count = 0;
    for (index, result) in results.iter().enumerate() {
        let label = |name: &str| result["metric"][name].as_str();
        let name = match (label("exported_namespace").or(label("namespace")), NAME_LABELS.into_iter().find_map(label)) {
            (Some(namespace), Some(name)) => format!("{namespace}/{name}"),
            (_, name) => name.unwrap_or_default().into(),
        };
        let values =
            result["values"].as_array().into_iter().flatten().filter(|pair| !pair[1].as_str().is_some_and(is_gap));
        let sample = |pair: &Value| Some((moment_of_number(pair[0].as_f64()?)?, replicas(pair[1].as_str()?)?));
        let samples: Samples = values.map(sample).collect::<Option<_>>().with_context(|| {
            format!(
                "data.result[{index}].values: expected times with numbers from 0 to {}; query a count of replicas",
                u16::MAX
            )
        })?;
        count += samples.len();
        ensure!(count <= MAX_SAMPLES, "it has over {MAX_SAMPLES} counts; use a longer step");
        all.push((name, samples));
    }
    Ok(all)
}

/// Whether a timeline's file is such a series, and no list of entries.
pub fn is_series(source: &Source) -> bool {
    let name = source.name.to_lowercase();
    name.ends_with(".csv")
        || name.ends_with(".tsv")
        || source.text.trim_start().starts_with('{') && source.text.contains("\"status\"")
}

/// Dates count from the earliest of them. Of each series, only the samples that change its count are kept.
pub fn read(source: &Source) -> anyhow::Result<Vec<Series>> {
    let read = if source.text.trim_start().starts_with('{') { read_prometheus } else { read_csv };
    let columns = read(&source.text).with_context(|| source.name.clone())?;
    let moments = || columns.iter().flat_map(|(_, samples)| samples).map(|(at, _)| *at);
    ensure!(moments().next().is_some(), "{}: it has no replica counts", source.name);
    let start = moments().filter_map(|at| if let Moment::Date(date) = at { Some(date) } else { None }).min();
    let offset = |at: Moment| match (at, start) {
        (Moment::Date(date), Some(start)) => Ok(date.since(start)),
        (Moment::Offset(offset), None) => Ok(offset),
        _ => Err(anyhow!("{}: it has both dates and times since the start; use one form", source.name)),
    };
    let mut all = Vec::new();
    for (name, samples) in &columns {
        let mut samples =
            samples.iter().map(|(at, count)| Ok((offset(*at)?, *count))).collect::<anyhow::Result<Vec<_>>>()?;
        samples.sort_by_key(|(at, _)| *at);
        ensure!(
            samples.last().is_none_or(|(at, _)| *at <= times::MAX_DURATION),
            "{}: it spans over a year; shorten it",
            source.name
        );
        // The last sample says how long the series lasts.
        let last = samples.pop();
        samples.dedup_by_key(|(_, count)| *count);
        samples.extend(last);
        all.push(Series { name: name.clone(), samples });
    }
    all.retain(|series| !series.samples.is_empty());
    Ok(all)
}
