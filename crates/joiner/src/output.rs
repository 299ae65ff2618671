//! Data goes to standard output, and all else to standard error.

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
    /// `text` is told whether to be wide.
    pub fn print(&self, data: &impl serde::Serialize, text: impl FnOnce(bool) -> String) -> anyhow::Result<()> {
        match self.output {
            Format::Json => print_json(data),
            Format::Yaml => print(&printable(&serde_saphyr::to_string(&serde_json::to_value(data)?)?)),
            format => print(&painted(&printable(&text(format == Format::Wide)))),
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

/// Colours each line by how it starts; not in a pipe, nor under `NO_COLOR`.
pub fn painted(text: &str) -> String {
    let paint = |line: &str| {
        let is_heading =
            line.contains("  ") && line.starts_with(char::is_alphabetic) && !line.contains(char::is_lowercase);
        let style = match line.trim_start().split(' ').next().unwrap_or_default() {
            _ if is_heading => Style::new().bold(),
            "+" | "Fix:" => Style::new().green(),
            "-" | "Cannot" | "Held:" => Style::new().red(),
            "~" | "Waits:" => Style::new().yellow(),
            "Bill:" => Style::new().bold(),
            _ => return line.to_owned(),
        };
        style.apply_to(line).to_string()
    };
    text.lines().map(paint).collect::<Vec<_>>().join("\n")
}

pub fn note(text: &str) {
    eprintln!("note: {}", printable(text));
}

/// A spinner on a terminal's standard error, until it is dropped.
pub struct Busy(ProgressBar, &'static str);

impl Busy {
    pub fn with(task: &'static str) -> Self {
        let spinner = ProgressBar::new_spinner().with_message(task);
        if !spinner.is_hidden() {
            spinner.enable_steady_tick(Duration::from_millis(120));
        }
        Self(spinner, task)
    }

    pub fn count(&self, done: usize) {
        if done.is_multiple_of(500) {
            self.0.set_message(format!("{}: {done} objects", self.1));
        }
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}

pub fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let cells = |row: Vec<String>| row.into_iter().take(header.len()).map(|cell| printable(&cell).replace('\n', "\\n"));
    let mut table = Table::new();
    table
        .load_style(presets::NOTHING)
        .set_header(header)
        .add_rows(rows.into_iter().map(|row| cells(row).collect::<Vec<_>>()));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The first few, and how many more there are.
pub fn some_of(names: &[String]) -> String {
    joiner_engine::first_few(3, names)
}

pub fn rounded(dollars: f64) -> f64 {
    (dollars * 1e6).round() / 1e6 + 0.0
}

/// Bytes to a tenth of a GiB, and all else exactly.
pub fn amount(resource: &str, amount: i64) -> String {
    match resource {
        "memory" | "ephemeral-storage" => format!("{}Gi", (amount as f64 / f64::from(1 << 30) * 10.0).round() / 10.0),
        _ => Resources::quantity(resource, amount).to_string(),
    }
}
