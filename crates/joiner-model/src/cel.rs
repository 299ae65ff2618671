//! Compiles and runs the CEL expressions that users write. A bad expression gives an error, never a panic.

use std::panic::{AssertUnwindSafe, catch_unwind};

pub use kube_cel::cel::{Context, ExecutionError, Program, Value};

/// The interpreter recurses for each operator and bracket, so their number is bounded, and it gets a stack to match.
const MAX_SYMBOLS: usize = 400;
const STACK_BYTES: usize = 256 << 20;

/// Runs the interpreter, which panics on syntax that it lacks, such as message literals.
pub fn guarded<T>(work: impl FnOnce() -> Result<T, String>) -> Result<T, String> {
    stacker::maybe_grow(STACK_BYTES / 2, STACK_BYTES, || catch_unwind(AssertUnwindSafe(work)))
        .unwrap_or_else(|_| Err("it uses syntax that is not supported".into()))
}

pub fn compile(expression: &str) -> Result<Program, String> {
    let is_nesting = |c: &char| "([{.?!+-*/%<>=&|".contains(*c);
    if expression.chars().filter(is_nesting).count() + expression.matches(" in").count() > MAX_SYMBOLS {
        return Err(format!("it has over {MAX_SYMBOLS} operators and brackets"));
    }
    let first_line = |error: String| error.lines().next().unwrap_or_default().to_owned();
    guarded(|| Program::compile(&without_bindings(expression)).map_err(|error| first_line(error.to_string())))
}

/// The interpreter lacks `cel.bind(name, value, body)`, which means the same as `[value].map(name, body)[0]`.
fn without_bindings(expression: &str) -> String {
    let mut text = expression.to_owned();
    while let Some((before, rest)) = text.rsplit_once("cel.bind(")
        && let [first, second, end] = argument_ends(rest)[..]
    {
        let name = &rest[..first];
        let value = &rest[first + 1..second];
        let body = &rest[second + 1..end];
        text = format!("{before}[{value}].map({name}, {body})[0]{}", &rest[end + 1..]);
    }
    text
}

/// Where each argument ends, in the text after a call's opening parenthesis.
fn argument_ends(text: &str) -> Vec<usize> {
    let mut ends = Vec::new();
    let mut depth = 0;
    let mut quote = None;
    let mut letters = text.char_indices();
    while let Some((at, letter)) = letters.next() {
        match (quote, letter) {
            (Some(_), '\\') => {
                letters.next();
            }
            (Some(opener), _) => quote = (letter != opener).then_some(opener),
            (None, '"' | '\'') => quote = Some(letter),
            (None, '(' | '[' | '{') => depth += 1,
            (None, ')') if depth == 0 => return [ends, vec![at]].concat(),
            (None, ')' | ']' | '}') => depth -= 1,
            (None, ',') if depth == 0 => ends.push(at),
            _ => {}
        }
    }
    Vec::new()
}
