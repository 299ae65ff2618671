//! Converts Joiner's launch templates and fleets to the SDK's requests, which `sdk` sends.

use aws_sdk_ec2::operation::create_fleet::builders::CreateFleetFluentBuilder;
use aws_sdk_ec2::types::*;
use joiner_api::Labels;
use joiner_ec2::api::{Disk, Fleet, Interface, LaunchTemplate};
use joiner_model::{CapacityType, Reservation};

const INTERRUPTIBLE: &str = "interruptible-capacity-reservation";

pub fn tags(labels: &Labels) -> Option<Vec<Tag>> {
    Some(labels.iter().map(|(key, value)| Tag::builder().key(key).value(value).build()).collect())
}

pub fn tag_specifications(resources: &[&str], labels: &Labels) -> Option<Vec<TagSpecification>> {
    Some(
        resources
            .iter()
            .map(|resource| {
                TagSpecification::builder().resource_type((*resource).into()).set_tags(tags(labels)).build()
            })
            .collect(),
    )
}

fn block_device(disk: &Disk) -> LaunchTemplateBlockDeviceMappingRequest {
    let positive =
        |amount: Option<i64>| amount.and_then(|amount| i32::try_from(amount).ok()).filter(|amount| *amount > 0);
    let ebs = disk.mapping.ebs.as_ref().map(|ebs| {
        LaunchTemplateEbsBlockDeviceRequest::builder()
            .set_delete_on_termination(ebs.delete_on_termination)
            .set_encrypted(ebs.encrypted)
            .set_iops(positive(ebs.iops))
            .set_throughput(positive(ebs.throughput))
            .set_kms_key_id(ebs.kms_key_id.clone())
            .set_snapshot_id(ebs.snapshot_id.clone())
            .set_volume_initialization_rate(ebs.volume_initialization_rate)
            .set_volume_size(disk.gibibytes)
            .set_volume_type(ebs.volume_type.as_deref().map(Into::into))
            .build()
    });
    LaunchTemplateBlockDeviceMappingRequest::builder()
        .set_device_name(disk.mapping.device_name.clone())
        .set_ebs(ebs)
        .build()
}

fn network_interface(
    template: &LaunchTemplate,
    slot: &Interface,
) -> LaunchTemplateInstanceNetworkInterfaceSpecificationRequest {
    let interface = LaunchTemplateInstanceNetworkInterfaceSpecificationRequest::builder()
        .set_network_card_index(slot.card)
        .device_index(slot.device)
        .set_interface_type(slot.kind.clone())
        .set_groups(Some(template.security_groups.clone()));
    // Such an interface has no addresses.
    if slot.kind.as_deref() == Some("efa-only") {
        return interface.build();
    }
    let tracking = template.connection_tracking.as_ref().map(|timeouts| {
        ConnectionTrackingSpecificationRequest::builder()
            .set_tcp_established_timeout(timeouts.tcp_established_timeout)
            .set_udp_stream_timeout(timeouts.udp_stream_timeout)
            .set_udp_timeout(timeouts.udp_timeout)
            .build()
    });
    let interface = interface
        .set_associate_public_ip_address(template.public_address)
        .set_connection_tracking_specification(tracking);
    if template.is_ipv6 {
        interface.set_ipv6_prefix_count(template.prefix_count).ipv6_address_count(1).primary_ipv6(true).build()
    } else {
        interface.set_ipv4_prefix_count(template.prefix_count).build()
    }
}

/// An ordinary reservation is launched into as if on demand.
fn special_market(reservation: &Reservation) -> Option<&'static str> {
    match reservation {
        Reservation { is_block: true, .. } => Some("capacity-block"),
        Reservation { is_interruptible: true, .. } => Some(INTERRUPTIBLE),
        _ => None,
    }
}

fn reservation_specification(
    template: &LaunchTemplate,
) -> Option<LaunchTemplateCapacityReservationSpecificationRequest> {
    let specification = LaunchTemplateCapacityReservationSpecificationRequest::builder();
    let Some(reservation) = &template.reservation else {
        return template
            .shuns_reservations
            .then(|| specification.capacity_reservation_preference("none".into()).build());
    };
    let target = CapacityReservationTarget::builder().capacity_reservation_id(&reservation.id).build();
    Some(
        specification
            .capacity_reservation_preference("capacity-reservations-only".into())
            .capacity_reservation_target(target)
            .build(),
    )
}

pub fn template_data(template: &LaunchTemplate) -> RequestLaunchTemplateData {
    let options = &template.metadata_options;
    let metadata = LaunchTemplateInstanceMetadataOptionsRequest::builder()
        .http_endpoint(options.http_endpoint.as_str().into())
        .set_http_protocol_ipv6((!template.omits_metadata_ipv6).then(|| options.http_protocol_ipv6.as_str().into()))
        .set_http_put_response_hop_limit(i32::try_from(options.http_put_response_hop_limit).ok())
        .http_tokens(options.http_tokens.as_str().into())
        .instance_metadata_tags("disabled".into());
    let tagged = ["network-interface"].into_iter().chain(template.is_spot.then_some("spot-instances-request"));
    let specification = |resource: &str| {
        LaunchTemplateTagSpecificationRequest::builder()
            .resource_type(resource.into())
            .set_tags(tags(&template.tags))
            .build()
    };
    let placement = LaunchTemplatePlacementRequest::builder()
        .tenancy(template.tenancy.as_str().into())
        .set_group_id(template.placement_group.clone())
        .set_partition_number(template.partition);
    let nesting = |value: &str| LaunchTemplateCpuOptionsRequest::builder().nested_virtualization(value.into()).build();
    let capacity_type = template.reservation.as_ref().and_then(special_market);
    RequestLaunchTemplateData::builder()
        .placement(placement.build())
        .set_cpu_options(template.nested_virtualization.as_deref().map(nesting))
        .enclave_options(LaunchTemplateEnclaveOptionsRequest::builder().enabled(template.has_enclaves).build())
        .set_capacity_reservation_specification(reservation_specification(template))
        .set_instance_market_options(
            capacity_type
                .map(|name| LaunchTemplateInstanceMarketOptionsRequest::builder().market_type(name.into()).build()),
        )
        .image_id(&template.image)
        .user_data(&template.user_data)
        .iam_instance_profile(
            LaunchTemplateIamInstanceProfileSpecificationRequest::builder().name(&template.instance_profile).build(),
        )
        .set_block_device_mappings(
            Some(template.disks.iter().map(block_device).collect::<Vec<_>>()).filter(|disks| !disks.is_empty()),
        )
        .monitoring(LaunchTemplatesMonitoringRequest::builder().enabled(template.detailed_monitoring).build())
        .metadata_options(metadata.build())
        .set_network_interfaces(Some(
            template.interfaces.iter().map(|slot| network_interface(template, slot)).collect(),
        ))
        .set_tag_specifications(Some(tagged.map(specification).collect()))
        .build()
}

pub fn fleet_request(request: CreateFleetFluentBuilder, fleet: &Fleet) -> CreateFleetFluentBuilder {
    let configurations = fleet.overrides.iter().map(|(template, choices)| {
        let overrides = choices.iter().map(|each| {
            FleetLaunchTemplateOverridesRequest::builder()
                .set_priority(fleet.ranking.iter().position(|name| *name == each.instance_type).map(|rank| rank as f64))
                .instance_type(each.instance_type.as_str().into())
                .subnet_id(&each.subnet)
                .build()
        });
        FleetLaunchTemplateConfigRequest::builder()
            .launch_template_specification(
                FleetLaunchTemplateSpecificationRequest::builder()
                    .launch_template_name(template)
                    .version("$Latest")
                    .build(),
            )
            .set_overrides(Some(overrides.collect()))
            .build()
    });
    let capacity_type = match fleet.reservation.as_ref().and_then(special_market) {
        Some(INTERRUPTIBLE) => "reserved-capacity",
        Some(block) => block,
        None if fleet.capacity_type == CapacityType::Spot => "spot",
        None => "on-demand",
    };
    let target = TargetCapacitySpecificationRequest::builder()
        .total_target_capacity(fleet.count as i32)
        .default_target_capacity_type(capacity_type.into());
    let request = request
        .r#type(FleetType::Instant)
        .client_token(&fleet.token)
        .set_context(fleet.context.clone())
        .target_capacity_specification(target.build())
        .set_launch_template_configs(Some(configurations.collect()))
        .set_tag_specifications(tag_specifications(&["instance", "volume", "fleet"], &fleet.tags));
    let (spot, on_demand) = if fleet.ranking.is_empty() {
        (SpotAllocationStrategy::PriceCapacityOptimized, FleetOnDemandAllocationStrategy::LowestPrice)
    } else {
        (SpotAllocationStrategy::CapacityOptimizedPrioritized, FleetOnDemandAllocationStrategy::Prioritized)
    };
    match capacity_type {
        "capacity-block" => request,
        "reserved-capacity" => request.reserved_capacity_options(
            ReservedCapacityOptionsRequest::builder().reservation_types(INTERRUPTIBLE.into()).build(),
        ),
        "spot" => request.spot_options(SpotOptionsRequest::builder().allocation_strategy(spot).build()),
        _ => request.on_demand_options(OnDemandOptionsRequest::builder().allocation_strategy(on_demand).build()),
    }
}
