//! Turns YAML into JSON text, which is small in memory and can be read one object at a time.
//!
//! The parser enforces the limits that are set here, but for the one on nested merge keys. Its typed errors, and the
//! place that they name, decide what the user is told.

use serde_json::value::RawValue;
use serde_saphyr::budget::BudgetBreach;
use serde_saphyr::granit_parser::{self, ErrorKind, Event, Parser};
use serde_saphyr::{Budget, Error, ExternalMessageSource, Location, MessageFormatter, Options, UserMessageFormatter};

use super::limits::{MAX_OBJECTS, MAX_YAML_BYTES, MIB, too_many_objects};
use super::transcode::JsonDocument;

const MAX_DEPTH: usize = 64;
const MAX_MERGE_DEPTH: usize = 3;
/// This allows a key or a value for every five bytes of the largest file, which is far denser than an export.
const MAX_VALUES: usize = 20_000_000;
/// How many values the aliases of one document may stand for.
const MAX_ALIASED_VALUES: usize = 1_000_000;
/// How much text aliases may add to a file, beyond its own size again.
const MAX_ALIASED_BYTES: usize = 16 * MIB;

/// Why a file cannot be read, and what to do about it.
pub struct YamlError {
    pub line: Option<u64>,
    pub message: String,
}

/// The budgets count a value again each time that an alias repeats it, also under a merge key. They hold for the whole
/// file, so they grow with its size.
pub fn options(file_bytes: usize) -> Options {
    let mut budget = Budget::default();
    budget.max_depth = MAX_DEPTH;
    budget.max_documents = MAX_OBJECTS;
    budget.max_nodes = MAX_VALUES.min(file_bytes + 4 * MAX_ALIASED_VALUES);
    budget.max_total_scalar_bytes = 2 * file_bytes + MAX_ALIASED_BYTES;
    budget.max_recorded_anchor_events = MAX_ALIASED_VALUES + file_bytes / 10;
    budget.max_recorded_anchor_bytes = budget.max_total_scalar_bytes;
    // The limit on nodes bounds these four as well.
    budget.max_events = usize::MAX;
    budget.max_anchors = usize::MAX;
    budget.max_aliases = usize::MAX;
    budget.max_merge_keys = usize::MAX;
    // One anchor that every object refers to is ordinary in manifests.
    budget.enforce_alias_anchor_ratio = false;

    let mut options = Options::default();
    options.budget = Some(budget);
    options.alias_limits.max_total_replayed_events = MAX_ALIASED_VALUES;
    options.emit_comments = false;
    options.with_snippet = false;
    options
}

/// Returns the documents that are not empty.
pub fn to_json(text: &str) -> Result<Vec<Box<RawValue>>, YamlError> {
    if text.len() > MAX_YAML_BYTES {
        let message = format!("it is YAML of over {} MiB; export JSON, or use `joiner snapshot`", MAX_YAML_BYTES / MIB);
        return Err(YamlError { line: None, message });
    }
    check_merge_depth(text)?;
    match serde_saphyr::from_str_multiple_with_options::<JsonDocument, Vec<_>>(text, options(text.len())) {
        Ok(documents) => Ok(documents.into_iter().map(|document| document.0).collect()),
        Err(error) => Err(YamlError { line: error.location().map(|at| at.line()), message: describe(&error, text) }),
    }
}

/// The library copies a merged value once for each merge key that it is written under, and no budget counts the copies.
fn check_merge_depth(text: &str) -> Result<(), YamlError> {
    if text.matches("<<").nth(MAX_MERGE_DEPTH).is_none() {
        return Ok(());
    }
    let parser = Parser::new_from_str_with_options(text, granit_parser::options! { emit_comments: false });
    // For each collection that is open, this holds whether it is the value of a merge key.
    let mut open: Vec<bool> = Vec::new();
    let mut follows_merge_key = false;
    // A syntax error ends the loop, and is reported when the text is converted.
    for (event, span) in parser.map_while(Result::ok) {
        match &event {
            Event::MappingStart(..) | Event::SequenceStart(..) => open.push(follows_merge_key),
            Event::MappingEnd | Event::SequenceEnd => {
                open.pop();
            }
            _ => {}
        }
        follows_merge_key = matches!(&event, Event::Scalar(value, ..) if value == "<<");
        if follows_merge_key && open.iter().filter(|is_merged| **is_merged).count() >= MAX_MERGE_DEPTH {
            let message = format!("merge keys are nested more than {MAX_MERGE_DEPTH} deep; write the fields out");
            return Err(YamlError { line: Some(span.start.line() as u64), message });
        }
    }
    Ok(())
}

fn describe(error: &Error, text: &str) -> String {
    let too_deep = || format!("it is nested more than {MAX_DEPTH} levels deep, which no manifest is; remove that part");
    match error {
        Error::AliasError { error, .. } => describe(error, text),
        Error::Budget { breach: BudgetBreach::Depth { .. }, .. } => too_deep(),
        Error::Budget { breach: BudgetBreach::Documents { .. }, .. } => too_many_objects(),
        Error::Budget { breach: BudgetBreach::Nodes { nodes }, .. } if *nodes > MAX_VALUES => {
            format!("it has over {MAX_VALUES} keys and values; split it, or export JSON")
        }
        Error::Budget { breach: BudgetBreach::RecordedAnchorEvents { .. }, .. }
        | Error::AliasReplayLimitExceeded { .. } => {
            "its anchors and aliases stand for over a million values; write it out, or split it".into()
        }
        Error::Budget { .. } => "it is too large once its aliases are expanded; split it, or export JSON".into(),
        Error::DuplicateMappingKey { key: Some(key), .. } => format!("duplicate key {key}; remove one of the two"),
        Error::UnknownAnchor { .. } => {
            "an alias names no anchor; define the anchor above it, or quote a value that starts with `*`".into()
        }
        _ if error.location().is_some_and(|at| is_at_placeholder(text, at)) => {
            "a template's `{{` is not YAML; pipe in the output of `helm template`, or put the value in quotes".into()
        }
        Error::Message { msg, .. } => msg.clone(),
        _ => {
            let kind = syntax_error_kind(error);
            if matches!(kind, Some(ErrorKind::RecursionLimitExceeded)) {
                return too_deep();
            }
            let column = error.location().map_or(String::new(), |at| format!(" at column {}", at.column()));
            format!("this is not valid YAML: {}{column}; {}", UserMessageFormatter.format_message(error), fix(kind))
        }
    }
}

fn syntax_error_kind(error: &Error) -> Option<&ErrorKind> {
    let Error::ExternalMessage { source, .. } = error else { return None };
    let ExternalMessageSource::Parser(error) = &**source else { return None };
    Some(error.kind())
}

fn fix(kind: Option<&ErrorKind>) -> &'static str {
    match kind {
        Some(
            ErrorKind::TabNotAllowed
            | ErrorKind::TabInBlockIndentation
            | ErrorKind::TabInIndentation
            | ErrorKind::TabInPlainScalar
            | ErrorKind::TabAtBlockScalarStart,
        ) => "indent with spaces",
        Some(
            ErrorKind::InvalidIndentation
            | ErrorKind::InvalidBlockScalarIndent
            | ErrorKind::ExpectedBlockMappingKey
            | ErrorKind::ExpectedBlockSequenceEntry
            | ErrorKind::BlockSequenceEntryNotAllowed,
        ) => "check the indentation",
        Some(ErrorKind::MappingValueNotAllowed | ErrorKind::InvalidColonPlacement) => {
            "check the indentation, and quote a value that holds `: `"
        }
        Some(ErrorKind::SimpleKeyExpected) => "check the indentation, and that each key ends in `: `",
        _ => "correct it there",
    }
}

/// Whether the parser stopped on a `{{`, or on the character after it. A `{{` anywhere else says nothing of the error.
fn is_at_placeholder(text: &str, at: Location) -> bool {
    let Some(line) = text.lines().nth((at.line() as usize).saturating_sub(1)) else { return false };
    let column = at.column() as usize;
    let nearby: String = line.chars().take(column + 1).skip(column.saturating_sub(3)).collect();
    nearby.contains("{{")
}
