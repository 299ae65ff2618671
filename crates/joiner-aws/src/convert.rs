//! Converts the SDK's replies and errors to the types of `joiner_ec2::api`, for `sdk`.

use std::error::Error;

use aws_sdk_ec2::error::{ProvideErrorMetadata, SdkError};
use aws_sdk_ec2::types::{self, InstanceTypeInfo};
use joiner_api::Time;
use joiner_api::nodeclass::ReservationStatus;
use joiner_ec2::api::{AwsError, InstanceFacts, InstanceStatus, Override, Reservation};
use joiner_ec2::{Accelerator, TypeFacts};

type Response = aws_sdk_ec2::config::http::HttpResponse;

/// For `map_err`.
pub fn failed<E: ProvideErrorMetadata + Error + 'static>(
    action: &'static str,
) -> impl Fn(SdkError<E, Response>) -> AwsError {
    move |error| match (&error, error.code()) {
        (SdkError::ServiceError(service), Some(code)) => AwsError {
            action,
            code: code.into(),
            message: error.message().unwrap_or_default().into(),
            // EC2 throttles with 503, before it does anything.
            is_doubtful: service.raw().status().is_server_error() && code != "RequestLimitExceeded",
        },
        _ => AwsError { action, code: "NoAnswer".into(), message: with_causes(&error), is_doubtful: true },
    }
}

/// The SDK's own rendering appends a dump of the whole response, and the root cause alone lacks its context.
fn with_causes(error: &(dyn Error + 'static)) -> String {
    anyhow::Chain::new(error).map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

pub fn text(value: Option<&str>) -> String {
    value.unwrap_or_default().into()
}

pub fn time(value: Option<&aws_sdk_ec2::primitives::DateTime>) -> Option<Time> {
    Some(Time(value?.to_millis().ok()?))
}

fn number(value: Option<i32>) -> i64 {
    value.unwrap_or(0).into()
}

/// The bandwidth of the whole instance, as in Karpenter's label. Several cards often share it, so their sum is too
/// much.
fn baseline_mbps(name: &str, network: &types::NetworkInfo) -> i64 {
    let cards = network.network_cards();
    let stated = network.network_performance().and_then(|text| text.strip_suffix(" Gigabit")?.parse::<f64>().ok());
    let gbps = match (name, stated) {
        // Karpenter's table has less for these than EC2's API states, and users' requirements go by that table.
        ("i7ie.48xlarge" | "i7ie.metal-48xl", _) => 100.0,
        ("i8ge.48xlarge" | "i8ge.metal-48xl", _) => 180.0,
        (_, Some(stated)) if cards.len() > 1 => stated,
        _ => cards.iter().filter_map(|card| card.baseline_bandwidth_in_gbps()).sum(),
    };
    (gbps * 1000.0).round() as i64
}

/// `None` for a type that cannot run a Linux node.
pub fn type_facts(info: &InstanceTypeInfo) -> Option<TypeFacts> {
    let name = info.instance_type()?.as_str();
    let processor = info.processor_info()?;
    let network = info.network_info()?;
    let storage = info.instance_storage_info();
    let architecture = processor
        .supported_architectures()
        .iter()
        .map(|each| each.as_str())
        .find(|name| ["x86_64", "arm64"].contains(name))?;
    let card =
        network.network_cards().iter().find(|card| card.network_card_index() == network.default_network_card_index());
    let ebs = info.ebs_info();
    let optimised = ebs
        .filter(|ebs| ebs.ebs_optimized_support().is_some_and(|support| support.as_str() == "default"))
        .and_then(|ebs| ebs.ebs_optimized_info());
    let has_nvme =
        storage.and_then(|storage| storage.nvme_support()).is_some_and(|support| support.as_str() != "unsupported");
    let gpus = info.gpu_info().map_or(&[][..], |gpus| gpus.gpus()).iter().map(|gpu| Accelerator {
        name: text(gpu.name()),
        maker: text(gpu.manufacturer()),
        count: number(gpu.count()),
        mib: number(gpu.memory_info().and_then(|memory| memory.size_in_mib())),
        cores: 0,
    });
    let accelerators = match info.neuron_info() {
        Some(neuron) => {
            let cores = |device: &types::NeuronDeviceInfo| number(device.core_info().and_then(|core| core.count()));
            neuron
                .neuron_devices()
                .iter()
                .map(|each| Accelerator {
                    name: text(each.name()),
                    maker: "AWS".into(),
                    count: number(each.count()),
                    mib: 0,
                    cores: cores(each),
                })
                .collect()
        }
        None => {
            let devices =
                info.inference_accelerator_info().map_or(&[][..], |inference| inference.accelerators()).iter();
            devices
                .map(|each| Accelerator {
                    name: text(each.name()),
                    maker: text(each.manufacturer()),
                    count: number(each.count()),
                    ..Accelerator::default()
                })
                .collect()
        }
    };
    let is_sold =
        |capacity_type: &str| info.supported_usage_classes().iter().any(|class| class.as_str() == capacity_type);
    let strategies = info.placement_group_info().map_or(&[][..], |placement| placement.supported_strategies());
    let is_unsupported = |name: &&str| strategies.iter().all(|strategy| strategy.as_str() != *name);
    let mut cards: Vec<_> = network.network_cards().iter().filter(|_| network.network_cards().len() > 1).collect();
    cards.sort_by_key(|card| card.network_card_index());
    Some(TypeFacts {
        cards: cards.into_iter().map(|card| number(card.maximum_network_interfaces())).collect(),
        efas: number(network.efa_info().and_then(|efa| efa.maximum_efa_interfaces())),
        no_ena: network.ena_support().is_some_and(|support| support.as_str() == "unsupported"),
        nests: processor.supported_features().iter().any(|feature| feature.as_str() == "nested-virtualization"),
        no_enclaves: info.nitro_enclaves_support().is_none_or(|support| support.as_str() != "supported"),
        no_placement: ["cluster", "partition", "spread"].into_iter().filter(is_unsupported).map(Into::into).collect(),
        name: name.into(),
        cpus: info.v_cpu_info()?.default_v_cpus()?.into(),
        mib: info.memory_info()?.size_in_mib()?,
        arm: architecture == "arm64",
        maker: text(processor.manufacturer()),
        mhz: (processor.sustained_clock_speed_in_ghz().unwrap_or(0.0) * 1000.0).round() as i64,
        hypervisor: text(info.hypervisor().map(|name| name.as_str())),
        enis: number(card.and_then(|card| card.maximum_network_interfaces()).or(network.maximum_network_interfaces())),
        ips: number(network.ipv4_addresses_per_interface()),
        mbps: baseline_mbps(name, network),
        ebs_mbps: number(optimised.and_then(|info| info.maximum_bandwidth_in_mbps())),
        volumes: number(
            ebs.filter(|ebs| ebs.attachment_limit_type().is_some_and(|kind| kind.as_str() == "dedicated"))
                .and_then(|ebs| ebs.maximum_ebs_attachments()),
        ),
        encrypts: network.encryption_in_transit_supported().unwrap_or(false),
        disk_gb: storage.and_then(|storage| storage.total_size_in_gb()).unwrap_or(0),
        nvme: storage
            .filter(|_| has_nvme)
            .map_or(0, |storage| storage.disks().iter().map(|disk| number(disk.count())).sum()),
        gpus: gpus.collect(),
        accelerators,
        no_spot: !is_sold("spot"),
        no_on_demand: !is_sold("on-demand"),
        ..TypeFacts::default()
    })
}

pub fn instance_facts(instance: &types::Instance) -> InstanceFacts {
    let preference =
        instance.capacity_reservation_specification().and_then(|each| each.capacity_reservation_preference());
    let is_reserved = preference.is_some_and(|preference| preference.as_str() == "capacity-reservations-only");
    InstanceFacts {
        reservation: instance.capacity_reservation_id().filter(|_| is_reserved).map(Into::into),
        partition: instance.placement().and_then(|placement| placement.partition_number()),
        id: text(instance.instance_id()),
        instance_type: text(instance.instance_type().map(|name| name.as_str())),
        zone: text(instance.placement().and_then(|placement| placement.availability_zone())),
        subnet: text(instance.subnet_id()),
        image: text(instance.image_id()),
        security_groups: instance.security_groups().iter().map(|group| text(group.group_id())).collect(),
        is_spot: instance.spot_instance_request_id().is_some(),
        state: text(instance.state().and_then(|state| state.name()).map(|name| name.as_str())),
        launched: time(instance.launch_time()),
        tags: instance.tags().iter().map(|tag| (text(tag.key()), text(tag.value()))).collect(),
    }
}

pub fn choice(echoed: Option<&types::LaunchTemplateAndOverridesResponse>) -> Option<Override> {
    let overrides = echoed?.overrides()?;
    Some(Override { instance_type: overrides.instance_type()?.as_str().into(), subnet: text(overrides.subnet_id()) })
}

pub fn reservation(found: &types::CapacityReservation) -> Reservation {
    let status = ReservationStatus {
        id: text(found.capacity_reservation_id()),
        availability_zone: text(found.availability_zone()),
        instance_type: text(found.instance_type()),
        owner_id: text(found.owner_id()),
        instance_match_criteria: text(found.instance_match_criteria().map(|name| name.as_str())),
        end_time: time(found.end_date()),
        reservation_type: found.reservation_type().map(|name| name.as_str().into()),
        interruptible: Some(found.interruptible() == Some(true)),
        state: None,
    };
    Reservation { status, free: number(found.available_instance_count()), total: number(found.total_instance_count()) }
}

pub fn instance_status(found: &types::InstanceStatus) -> InstanceStatus {
    let failed_since = |summary: Option<&types::InstanceStatusSummary>| {
        let failed =
            summary?.details().iter().filter(|check| check.status().is_some_and(|status| status.as_str() == "failed"));
        failed.filter_map(|check| time(check.impaired_since())).min()
    };
    let event =
        |event: &types::InstanceStatusEvent| (text(event.code().map(|code| code.as_str())), text(event.description()));
    InstanceStatus {
        id: text(found.instance_id()),
        instance_failed: failed_since(found.instance_status()),
        system_failed: failed_since(found.system_status()),
        events: found.events().iter().map(event).collect(),
    }
}
