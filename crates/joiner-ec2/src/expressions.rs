//! Works out the CEL expressions of `spec.kubelet` for an instance type. `capacity` and `fleet` both ask it, so that a
//! node is configured as it was predicted.

use std::collections::BTreeMap;

use joiner_api::nodeclass::{Kubelet, MaxPods};
use joiner_model::cel::{self, Context, ExecutionError, Program, Value};

use crate::TypeFacts;
use crate::validate::NotReady;

const INVALID: &str = "KubeletExpressionInvalid";
const FAILED: &str = "KubeletExpressionEvaluationFailed";
const VARIABLES: &str = "instance_type, vcpus, memory_mib, default_enis, ips_per_eni and max_pods";

/// A class's kubelet settings, with their expressions compiled.
pub struct KubeletExpressions {
    kubelet: Kubelet,
    /// The programs by the path of their field.
    programs: BTreeMap<String, Program>,
}

impl KubeletExpressions {
    pub fn compile(kubelet: Kubelet) -> Result<Self, NotReady> {
        let mut programs = BTreeMap::new();
        for (field, text) in kubelet.expressions() {
            let complaint = |error: String| {
                NotReady::new(
                    INVALID,
                    format!("{field} is neither an amount nor a CEL expression ({error}); correct it"),
                )
            };
            let program = cel::compile(text).map_err(complaint)?;
            programs.insert(field, program);
        }
        Ok(Self { kubelet, programs })
    }

    /// Returns the settings with a value in place of each expression. `pod_limit` gives the most pods that a node has
    /// under some settings.
    pub fn resolve(&self, facts: &TypeFacts, pod_limit: impl Fn(&Kubelet) -> i64) -> Result<Kubelet, NotReady> {
        let mut kubelet = self.kubelet.clone();
        if self.programs.is_empty() {
            return Ok(kubelet);
        }
        // In the expression for `maxPods` itself, `max_pods` is the limit that the type would have without it.
        if let Some(count) = self.evaluate("maxPods", facts, pod_limit(&kubelet))? {
            kubelet.max_pods = Some(MaxPods::Count(count));
        }
        let max_pods = pod_limit(&kubelet);
        for (field, amounts) in
            [("kubeReserved", &mut kubelet.kube_reserved), ("systemReserved", &mut kubelet.system_reserved)]
        {
            for (resource, amount) in amounts.iter_mut().flatten() {
                if let Some(number) = self.evaluate(&format!("{field}.{resource}"), facts, max_pods)? {
                    *amount = with_unit(resource, number.unsigned_abs());
                }
            }
        }
        Ok(kubelet)
    }

    /// Returns `None` if the field has no expression.
    fn evaluate(&self, field: &str, facts: &TypeFacts, max_pods: i64) -> Result<Option<i32>, NotReady> {
        let field = format!("spec.kubelet.{field}");
        let Some(program) = self.programs.get(&field) else { return Ok(None) };
        let mut context = Context::default();
        context.add_variable_from_value("instance_type", facts.name.clone());
        let numbers = [
            ("vcpus", facts.cpus),
            ("memory_mib", facts.mib),
            ("default_enis", facts.enis),
            ("ips_per_eni", facts.ips),
            ("max_pods", max_pods),
        ];
        for (name, number) in numbers {
            context.add_variable_from_value(name, number);
        }
        let invalid = |problem: String| NotReady::new(INVALID, format!("{field} {problem}"));
        let failed = |problem: String| NotReady::new(FAILED, format!("for {}, {field} {problem}", facts.name));
        let number =
            match cel::guarded(|| Ok(program.execute(&context))).map_err(|error| invalid(format!("fails: {error}")))? {
                Ok(Value::Int(number)) => number as f64,
                Ok(Value::Float(number)) => number.trunc(),
                Ok(_) => return Err(invalid("gives no number; have it give an int or a double".into())),
                Err(ExecutionError::UndeclaredReference(name)) => {
                    return Err(invalid(format!("names {name}, which does not exist; the variables are {VARIABLES}")));
                }
                Err(error) => return Err(failed(format!("fails ({error}); correct it"))),
            };
        if !(0.0..=f64::from(i32::MAX)).contains(&number) {
            return Err(failed(format!("gives {number}; have it give a number from 0 to {}", i32::MAX)));
        }
        Ok(Some(number as i32))
    }
}

/// Karpenter rounds up, so that fewer launch templates are needed.
fn with_unit(resource: &str, number: u32) -> String {
    match resource {
        "cpu" => format!("{}m", number.next_multiple_of(10)),
        "memory" => format!("{}Mi", number.next_multiple_of(16)),
        "ephemeral-storage" => format!("{number}Gi"),
        _ => number.to_string(),
    }
}
