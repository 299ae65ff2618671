//! The feature gates that are particular to AWS, which `--aws-feature-gates` sets.

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct AwsGates {
    /// Whether `spec.kubelet` may hold CEL expressions.
    pub kubelet_expressions: bool,
    /// Whether nodes are launched for claims on NVIDIA GPUs.
    pub gpu_devices: bool,
    /// Whether nodes are launched for claims on Elastic Fabric Adapters.
    pub efa_devices: bool,
    /// Whether repair may reboot a node.
    pub reboots: bool,
}

impl AwsGates {
    /// The gates that only let objects mean what they say.
    pub const FOR_OBJECTS: Self =
        Self { kubelet_expressions: true, gpu_devices: true, efa_devices: true, reboots: false };

    /// Returns these gates, but for those to which `named` gives a value.
    pub fn with(self, named: impl Fn(&str) -> Option<bool>) -> Self {
        let [kubelet_expressions, gpu_devices, efa_devices, reboots] = joiner_api::aws::GATES.map(named);
        Self {
            kubelet_expressions: kubelet_expressions.unwrap_or(self.kubelet_expressions),
            gpu_devices: gpu_devices.unwrap_or(self.gpu_devices),
            efa_devices: efa_devices.unwrap_or(self.efa_devices),
            reboots: reboots.unwrap_or(self.reboots),
        }
    }
}
