//! Says which devices the DRA drivers of NVIDIA's GPUs and of Elastic Fabric Adapters publish on an instance type, so
//! that nodes can be launched for claims on them. EC2's API gives their numbers, and the rest is in the table here.

use joiner_api::Ec2NodeClass;
use joiner_api::aws::EFA_DRIVER;
use joiner_model::DeviceTemplates;
use serde_json::{Value, json};

use crate::validate::NotReady;
use crate::{AwsGates, TypeFacts};

const GPU_DRIVER: &str = "gpu.nvidia.com";
/// This annotation on a class repeats the NVIDIA driver's setting `consumableShares`.
pub const GPU_SHARING: &str = "karpenter.k8s.aws/nvidia-consumable-capacity";
const PCIE_ROOT: &str = "resource.kubernetes.io/pcieRoot";

/// How several claims may use one GPU.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Sharing {
    Off,
    Shares(u32),
    ByMemory,
    Unlimited,
}

struct Gpu {
    product: &'static str,
    architecture: &'static str,
    brand: &'static str,
    compute_capability: &'static str,
    memory: &'static str,
}

/// How a type's devices hang on its PCIe roots.
struct Wiring {
    /// Zero means that one root has them all.
    gpus_per_root: i64,
    /// Whether the EFAs are spread over the GPUs' roots. If not, they have roots of their own, two to each.
    shares_roots: bool,
    efa_subsystem: &'static str,
    /// The NUMA node of each root that has EFAs, where the driver gives it.
    numa_nodes: &'static [i64],
}

fn gpu_of(instance_type: &str) -> Option<Gpu> {
    let (product, architecture, brand, compute_capability, memory) = match instance_type.split_once('.')? {
        ("g4dn", _) => ("Tesla T4", "Turing", "Nvidia", "7.5.0", "15Gi"),
        ("g5", _) => ("NVIDIA A10G", "Ampere", "Nvidia", "8.6.0", "23028Mi"),
        ("g5g", "metal") => ("NVIDIA T4G", "Turing", "Nvidia", "7.5.0", "16Gi"),
        ("g5g", _) => ("NVIDIA T4G", "Turing", "Nvidia", "7.5.0", "15Gi"),
        ("g6" | "gr6", _) => ("NVIDIA L4", "Ada Lovelace", "Nvidia", "8.9.0", "23034Mi"),
        ("g6e", _) => ("NVIDIA L40S", "Ada Lovelace", "Nvidia", "8.9.0", "46068Mi"),
        ("g6f", "large" | "xlarge") => ("NVIDIA L4-3Q", "Ada Lovelace", "NvidiaVWS", "8.9.0", "3Gi"),
        ("g6f", "2xlarge") => ("NVIDIA L4-6Q", "Ada Lovelace", "NvidiaVWS", "8.9.0", "6Gi"),
        ("g6f" | "gr6f", "4xlarge") => ("NVIDIA L4-12Q", "Ada Lovelace", "NvidiaVWS", "8.9.0", "12Gi"),
        ("p3dn", _) => ("Tesla V100-SXM2-32GB", "Volta", "Tesla", "7.0.0", "32Gi"),
        ("p4d", _) => ("NVIDIA A100-SXM4-40GB", "Ampere", "Nvidia", "8.0.0", "40320Mi"),
        ("p4de", _) => ("NVIDIA A100-SXM4-80GB", "Ampere", "Nvidia", "8.0.0", "80Gi"),
        ("p5", _) => ("NVIDIA H100 80GB HBM3", "Hopper", "Nvidia", "9.0.0", "81152Mi"),
        ("p5e" | "p5en", _) => ("NVIDIA H200", "Hopper", "Nvidia", "9.0.0", "140Gi"),
        ("p6-b200", _) => ("NVIDIA B200", "Blackwell", "Nvidia", "10.0.0", "182784Mi"),
        ("p6-b300", _) => ("NVIDIA B300 SXM6 AC", "Blackwell", "Nvidia", "10.3.0", "268Gi"),
        _ => return None,
    };
    Some(Gpu { product, architecture, brand, compute_capability, memory })
}

fn wiring_of(instance_type: &str) -> Wiring {
    let (gpus_per_root, shares_roots, efa_subsystem, numa_nodes): (i64, bool, &str, &[i64]) =
        match instance_type.split_once('.').unwrap_or_default() {
            ("g4dn", "metal") => (2, false, "efa0", &[1]),
            ("g4dn" | "g5" | "g5g" | "p3dn", _) => (0, true, "efa0", &[]),
            ("g6" | "g6e", "48xlarge") => (1, false, "efa1", &[0, 1]),
            ("p4d" | "p4de", _) => (2, true, "efa0", &[0, 0, 1, 1]),
            ("p5", "4xlarge") => (1, true, "efa1", &[]),
            ("p5", _) => (1, true, "efa1", &[0, 0, 0, 0, 1, 1, 1, 1]),
            ("p5e", _) => (1, true, "efa1", &[1, 1, 0, 0, 3, 3, 2, 2]),
            ("p5en", _) => (2, true, "efa2", &[0, 0, 1, 1]),
            ("p6-b200", _) => (2, true, "efa3", &[0, 0, 1, 1]),
            ("p6-b300", _) => (1, true, "efa3", &[0, 0, 0, 0, 1, 1, 1, 1]),
            _ => (1, false, "efa1", &[]),
        };
    Wiring { gpus_per_root, shares_roots, efa_subsystem, numa_nodes }
}

fn sharing_of(class: &Ec2NodeClass) -> Result<Sharing, NotReady> {
    match class.metadata.annotation(GPU_SHARING).unwrap_or_default() {
        "" | "disabled" => Ok(Sharing::Off),
        "memory" => Ok(Sharing::ByMemory),
        "unlimited" => Ok(Sharing::Unlimited),
        other => other.parse().ok().filter(|shares| *shares > 0).map(Sharing::Shares).ok_or_else(|| {
            let message =
                format!("the annotation {GPU_SHARING} is {other:?}; write a number, memory, unlimited or disabled");
            NotReady::new("NVIDIAConsumableCapacityInvalid", message)
        }),
    }
}

/// Without the gate the annotation has no effect, as under Karpenter 1.14, and so cannot be wrong.
pub fn check_sharing(class: &Ec2NodeClass, gates: AwsGates) -> Option<NotReady> {
    sharing_of(class).err().filter(|_| gates.gpu_devices)
}

fn gpu_capacity(memory: &str, sharing: Sharing) -> Value {
    let divided = |default: &str, min: &str| {
        let range = json!({"min": min, "max": memory, "step": "1Mi"});
        json!({"value": memory, "requestPolicy": {"default": default, "validRange": range}})
    };
    match sharing {
        Sharing::Off => json!({"memory": {"value": memory}}),
        Sharing::ByMemory => json!({"memory": divided(memory, "1Mi")}),
        Sharing::Unlimited => json!({"memory": divided("0", "0")}),
        Sharing::Shares(count) => {
            let policy = json!({"default": 1, "validRange": {"min": 1, "max": count, "step": 1}});
            json!({"memory": divided("0", "0"), "shares": {"value": count, "requestPolicy": policy}})
        }
    }
}

/// A value that only a running node knows. Devices that will agree on it have the same text, which no selector expects.
fn unknown_value(name: impl std::fmt::Display) -> Value {
    json!({"string": format!("unknown-{name}")})
}

fn gpu_device(gpu: &Gpu, index: i64, root: i64, sharing: Sharing) -> Value {
    json!({
        "name": format!("gpu-{index}"),
        "attributes": {
            "type": {"string": "gpu"},
            "productName": {"string": gpu.product},
            "architecture": {"string": gpu.architecture},
            "brand": {"string": gpu.brand},
            "cudaComputeCapability": {"version": gpu.compute_capability},
            "driverVersion": unknown_value("version"),
            "cudaDriverVersion": unknown_value("version"),
            PCIE_ROOT: unknown_value(root),
        },
        "capacity": gpu_capacity(gpu.memory, sharing),
        "allowMultipleAllocations": sharing != Sharing::Off,
    })
}

fn efa_devices(facts: &TypeFacts, wiring: &Wiring, gpu_roots: i64) -> Vec<Value> {
    let device = |index: i64| {
        let place = if wiring.shares_roots { index * gpu_roots / facts.efas } else { index / 2 };
        let root = if wiring.shares_roots { place } else { gpu_roots + place };
        let mut attributes = json!({
            "pciDevice": {"string": "Elastic Fabric Adapter (EFA)"},
            "pciVendor": {"string": "Amazon.com, Inc."},
            "pciSubsystem": {"string": wiring.efa_subsystem},
            "rdma": {"bool": facts.name != "g4dn.metal"},
            PCIE_ROOT: unknown_value(root),
        });
        if let Some(numa_node) = wiring.numa_nodes.get(place as usize) {
            attributes["numaNode"] = json!({"int": numa_node});
        }
        json!({"name": format!("efa-{index}"), "attributes": attributes})
    };
    (0..facts.efas.min(MAX_DEVICES)).map(device).collect()
}

/// A ResourceSlice holds no more.
const MAX_DEVICES: i64 = 128;

/// The specs of the ResourceSlices that a node of this type gets, without a pool or a node name.
pub fn slice_specs(facts: &TypeFacts, class: &Ec2NodeClass, gates: AwsGates) -> Vec<Value> {
    let (Some(gpu), Some(listed)) = (gpu_of(&facts.name), facts.gpus.first()) else { return Vec::new() };
    // A fraction of a GPU is listed with a count of 0, and is published as one.
    let count = listed.count.clamp(1, MAX_DEVICES);
    let wiring = wiring_of(&facts.name);
    let per_root = if wiring.gpus_per_root == 0 { count } else { wiring.gpus_per_root };
    let mut specs = Vec::new();
    if gates.gpu_devices {
        let sharing = sharing_of(class).unwrap_or(Sharing::Off);
        let devices: Vec<Value> = (0..count).map(|index| gpu_device(&gpu, index, index / per_root, sharing)).collect();
        specs.push(json!({"driver": GPU_DRIVER, "devices": devices}));
    }
    // A class that lists its interfaces decides for itself which cards have an EFA.
    if gates.efa_devices && facts.efas > 0 && class.spec.interfaces().is_empty() {
        specs.push(json!({"driver": EFA_DRIVER, "devices": efa_devices(facts, &wiring, (count / per_root).max(1))}));
    }
    specs
}

/// Gives each type of a class's catalogue its devices. The types must be those of the region, in its order.
pub fn add_devices(catalog: &mut joiner_model::Catalog, types: &[TypeFacts], class: &Ec2NodeClass, gates: AwsGates) {
    for (instance_type, facts) in catalog.types.iter_mut().zip(types) {
        instance_type.devices = DeviceTemplates::of(slice_specs(facts, class, gates));
    }
}
