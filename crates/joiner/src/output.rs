//! How every command prints: formats, styled lines, tables, notes and the spinner. Data goes to standard output, and
//! all else to standard error.

use std::time::Duration;

use clap::{Args, ValueEnum};
use comfy_table::{Table, presets};
use console::Style;
use indicatif::ProgressBar;
use joiner_model::Resources;
pub use joiner_runtime::terminal::{is_closed, print, printable};

pub const HOURS_PER_MONTH: f64 = 730.0;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Text,
    Wide,
    Json,
    Yaml,
}

#[derive(Args)]
pub struct OutputFlag {
    /// The form of the output
    #[arg(short, long, value_enum, default_value = "text")]
    pub output: Format,
}

impl OutputFlag {
    /// Prints `data` as JSON or YAML, or else the lines of `text`, which is told whether to be wide.
    pub fn print(&self, data: &impl serde::Serialize, text: impl FnOnce(bool) -> Vec<Line>) -> anyhow::Result<()> {
        match self.output {
            Format::Json => print_json(data),
            Format::Yaml => print(&printable(&serde_saphyr::to_string(&serde_json::to_value(data)?)?)),
            format => {
                let lines: Vec<String> = text(format == Format::Wide).iter().map(Line::styled).collect();
                print(&lines.join("\n"))
            }
        }
    }
}

pub fn print_json(value: &impl serde::Serialize) -> anyhow::Result<()> {
    print_data(&serde_json::to_string_pretty(value)?)
}

/// JSON escapes only some of the characters that drive a terminal.
pub fn print_data(json: &str) -> anyhow::Result<()> {
    if json.bytes().all(|byte| byte < 0x7f) {
        return print(json);
    }
    let escape = |c: char| {
        if printable(&c.to_string()).len() > c.len_utf8() { format!("\\u{:04x}", u32::from(c)) } else { c.into() }
    };
    print(&json.chars().map(escape).collect::<String>())
}

/// What a line tells the reader, which decides its colour.
#[derive(Clone, Copy)]
pub enum Tone {
    Plain,
    Heading,
    /// The line shows an addition or a fix.
    Good,
    /// The line shows a removal, a refusal or a blocker.
    Bad,
    /// The line shows something that is under way or waiting.
    Pending,
}

/// One line of a command's text. In JSON it is a plain string.
#[derive(serde::Serialize)]
#[serde(transparent)]
pub struct Line {
    #[serde(skip)]
    pub tone: Tone,
    pub text: String,
}

impl Line {
    pub fn new(tone: Tone, text: impl Into<String>) -> Self {
        Self { tone, text: text.into() }
    }

    pub fn plain(text: impl Into<String>) -> Self {
        Self::new(Tone::Plain, text)
    }

    /// Returns text that is safe for a terminal. It has no colour in a pipe, or under `NO_COLOR`.
    pub fn styled(&self) -> String {
        let style = match self.tone {
            Tone::Plain => Style::new(),
            Tone::Heading => Style::new().bold(),
            Tone::Good => Style::new().green(),
            Tone::Bad => Style::new().red(),
            Tone::Pending => Style::new().yellow(),
        };
        style.apply_to(one_line(&self.text)).to_string()
    }
}

/// A line break in a name must not be able to forge a line of the answer.
pub fn one_line(text: &str) -> String {
    printable(text).replace('\n', "\\n").replace(['\u{2028}', '\u{2029}'], "\\n")
}

/// What makes an answer less than whole goes before it.
pub fn warning_lines(warnings: &[String]) -> Vec<Line> {
    const SHOWN: usize = 15;
    let mut lines: Vec<String> = warnings.iter().take(SHOWN).map(|text| format!("Warning: {text}")).collect();
    if warnings.len() > SHOWN {
        lines.push(format!("Warning: There are {} more, which -o json lists.", warnings.len() - SHOWN));
    }
    lines.into_iter().map(|text| Line::new(Tone::Bad, text)).collect()
}

/// Writes dollars with their sign.
pub fn signed(dollars: f64) -> String {
    format!("{}${:.2}", if dollars <= -0.005 { '-' } else { '+' }, dollars.abs())
}

/// Writes a span in its two largest units.
pub fn roughly(span: Duration) -> String {
    let seconds = span.as_secs();
    let step = if seconds >= 3600 { 60 } else { 1 };
    joiner_api::format_duration(Duration::from_secs(seconds - seconds % step))
}

/// Puts a blank line between paragraphs, and leaves out those that are empty.
pub fn paragraphs(all: impl IntoIterator<Item = Vec<Line>>) -> Vec<Line> {
    let mut lines = Vec::new();
    for paragraph in all {
        if !lines.is_empty() && !paragraph.is_empty() {
            lines.push(Line::plain(""));
        }
        lines.extend(paragraph);
    }
    lines
}

pub fn note(text: &str) {
    eprintln!("note: {}", one_line(text));
}

/// A spinner on a terminal's standard error, until it is dropped.
pub struct Busy {
    spinner: ProgressBar,
    task: &'static str,
}

impl Busy {
    pub fn with(task: &'static str) -> Self {
        let spinner = ProgressBar::new_spinner().with_message(task);
        if !spinner.is_hidden() {
            spinner.enable_steady_tick(Duration::from_millis(120));
        }
        Self { spinner, task }
    }

    pub fn count(&self, done: usize) {
        if done.is_multiple_of(500) {
            self.spinner.set_message(format!("{}: {done} objects", self.task));
        }
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.spinner.finish_and_clear();
    }
}

/// Returns the header, and then one line for each row.
pub fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> Vec<Line> {
    let cells = |row: Vec<String>| row.into_iter().take(header.len()).map(|cell| one_line(&cell));
    let mut table = Table::new();
    table
        .load_style(presets::NOTHING)
        .set_header(header)
        .add_rows(rows.into_iter().map(|row| cells(row).collect::<Vec<_>>()));
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    let mut lines: Vec<Line> = table.trim_fmt().lines().map(Line::plain).collect();
    if let Some(header) = lines.first_mut() {
        header.tone = Tone::Heading;
    }
    lines
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Names the first few, and says how many more there are.
pub fn some_of(names: &[impl std::fmt::Display]) -> String {
    joiner_engine::first_few(3, names)
}

pub fn rounded(dollars: f64) -> f64 {
    (dollars * 1e6).round() / 1e6 + 0.0
}

/// Writes bytes to a tenth of a GiB, and every other amount exactly.
pub fn amount(resource: &str, amount: i64) -> String {
    match resource {
        "memory" | "ephemeral-storage" => format!("{}Gi", (amount as f64 / f64::from(1 << 30) * 10.0).round() / 10.0),
        _ => Resources::quantity(resource, amount).to_string(),
    }
}
