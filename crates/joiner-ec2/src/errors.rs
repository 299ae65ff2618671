//! Classifies AWS's errors as the engine's [`Cause`]s, which decide what it tries next. Every error passes through here
//! on its way out of the provider.

use joiner_engine::cloud::{Cause, CloudError, Failure};
use joiner_model::{CapacityType, OfferingKey};

use crate::api::{AwsError, FleetError, FleetReply, Override};

/// A denial can be about the instance type only if it is about running the instance itself.
fn denial(message: &str) -> Cause {
    let after = |marker: &str| message.split_once(marker).and_then(|(_, rest)| rest.split_whitespace().next());
    let is_about_instance = after("to perform: ")
        .is_none_or(|action| ["ec2:RunInstances", "ec2:CreateFleet"].contains(&action))
        && after("on resource: ").is_none_or(|resource| resource.contains(":instance/"));
    if is_about_instance { Cause::TypeDenied } else { Cause::ActionDenied }
}

fn named_subnet(message: &str) -> Option<&str> {
    message.split(|c: char| !c.is_ascii_alphanumeric() && c != '-').find(|word| word.starts_with("subnet-"))
}

/// `offering` and `subnet` are those of the override that EC2 gave the error for.
pub fn failure(code: &str, message: &str, offering: Option<OfferingKey>, subnet: Option<&str>) -> Failure {
    let (cause, reason) = match code {
        _ if message.contains("limit of instances in this spread placement group") => {
            (Cause::ZoneFull, "InsufficientCapacity")
        }
        "ReservationCapacityExceeded"
        | "InsufficientInstanceCapacity"
        | "UnfulfillableCapacity"
        | "InsufficientCapacity"
        | "SpotMaxPriceTooLow" => (Cause::InsufficientCapacity, "InsufficientCapacity"),
        "Unsupported" => (Cause::NotOffered, "Unsupported"),
        "MaxSpotInstanceCountExceeded" => (Cause::Quota, "SpotQuotaExceeded"),
        "VcpuLimitExceeded" | "InstanceLimitExceeded" => (Cause::Quota, "VCPULimitExceeded"),
        "MaxFleetCountExceeded" => (Cause::Other, "FleetQuotaExceeded"),
        "InsufficientFreeAddressesInSubnet" => (
            subnet.or(named_subnet(message)).map_or(Cause::InsufficientCapacity, |id| Cause::SubnetUnusable(id.into())),
            "InsufficientFreeAddressesInSubnet",
        ),
        "AuthFailure.ServiceLinkedRoleCreationNotPermitted" => {
            (Cause::CapacityTypeClosed(CapacityType::Spot), "SpotSLRCreationFailed")
        }
        "UnauthorizedOperation" => (denial(message), "Unauthorized"),
        _ if message.contains("Not authorized for images") => (Cause::Other, "AMIAuthorizationFailure"),
        "AccessDenied" | "AccessDeniedException" => (Cause::ActionDenied, "Unauthorized"),
        "AuthFailure"
        | "ExpiredToken"
        | "RequestExpired"
        | "InvalidClientTokenId"
        | "NoCredentials"
        | "ExpiredTokenException"
        | "UnrecognizedClientException" => (Cause::Transient, "Unauthorized"),
        "RequestLimitExceeded" | "Throttling" | "ThrottlingException" | "RequestThrottled" => {
            (Cause::Transient, "RequestLimitExceeded")
        }
        // EC2 itself has answered, so the fault may be that of one zone, and may last.
        "InternalError" | "Unavailable" | "ServiceUnavailable" if offering.is_some() => (Cause::Other, "InternalError"),
        "InternalError" | "Unavailable" | "ServiceUnavailable" | "NoAnswer" => (Cause::Transient, "InternalError"),
        "InvalidLaunchTemplateName.NotFoundException" | "InvalidLaunchTemplateId.NotFound" => {
            (Cause::Stale, "LaunchTemplateNotFound")
        }
        // IAM takes some seconds to tell EC2 of a new profile.
        _ if message.contains("iamInstanceProfile.name") => (Cause::Other, "InstanceProfileNameInvalid"),
        _ if message.contains("belong to different networks") => (Cause::Other, "SecurityGroupSubnetVPCMismatch"),
        _ if message.contains("User data is limited to") => (Cause::Other, "UserDataSizeLimitExceeded"),
        _ if message.contains("not eligible for Free Tier") => (Cause::TypeDenied, "FreeTierIneligible"),
        "InvalidAMIID.Malformed" => (Cause::Other, "InvalidAMIID"),
        "InvalidAMIID.NotFound" => (Cause::Other, "AMINotFound"),
        "PendingVerification" => (Cause::Other, "AccountPendingVerification"),
        _ => (Cause::Other, "LaunchFailed"),
    };
    let cause = match cause {
        Cause::Other | Cause::ActionDenied => narrower_cause(message, offering.as_ref()).unwrap_or(cause),
        _ => cause,
    };
    Failure { cause, machine: offering, reason, message: format!("{code}: {message}") }
}

/// Whatever its code, an error that names a subnet, a zone or a type is about that.
fn narrower_cause(message: &str, offering: Option<&OfferingKey>) -> Option<Cause> {
    if let Some(subnet) = named_subnet(message) {
        return Some(Cause::SubnetUnusable(subnet.into()));
    }
    let offering = offering?;
    let names_offering: [&str; 3] = [&offering.zone, &offering.instance_type, "Availability Zone"];
    names_offering.iter().any(|name| message.contains(name)).then_some(Cause::NotOffered)
}

/// EC2 gives the cause on one override, and `UnfulfillableCapacity` on those that it then gave up on. That code means
/// "sold out" only in a reply that has no other.
pub fn fleet_failures(reply: &FleetReply, offering_of: impl Fn(&Override) -> Option<OfferingKey>) -> Vec<Failure> {
    const FILLER: &str = "UnfulfillableCapacity";
    let has_cause = reply.errors.iter().any(|error| error.code != FILLER);
    let mut failures = Vec::new();
    for FleetError { choice, code, message } in &reply.errors {
        let choice = choice.as_ref();
        let mut failure =
            failure(code, message, choice.and_then(&offering_of), choice.map(|each| each.subnet.as_str()));
        if has_cause && code == FILLER {
            failure.cause = Cause::Untried;
        }
        failures.push(failure);
    }
    failures
}

pub fn cloud_error(error: AwsError) -> CloudError {
    let mut failure = failure(&error.code, &error.message, None, None);
    failure.message = error.to_string();
    if error.is_doubtful {
        failure.cause = Cause::Transient;
    } else if failure.cause == Cause::TypeDenied && !["CreateFleet", "RunInstances"].contains(&error.action) {
        failure.cause = Cause::ActionDenied;
    }
    // The token is taken, so an earlier request with it may have launched.
    CloudError { is_doubtful: error.is_doubtful || error.code == "IdempotentParameterMismatch", failure }
}

/// Makes the error for a mistake that Joiner finds before AWS does.
pub fn invalid(action: &'static str, message: impl Into<String>) -> AwsError {
    AwsError { action, code: "InvalidRequest".into(), message: message.into(), is_doubtful: false }
}

/// Treats an error with one of these codes as success.
pub fn ignore_codes(codes: &[&str], result: Result<(), AwsError>) -> Result<(), AwsError> {
    result.or_else(|error| if codes.contains(&error.code.as_str()) { Ok(()) } else { Err(error) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_denial_of_the_instance_itself_is_blamed_on_its_type() {
        let said = |action: &str, resource: &str| {
            denial(&format!(
                "User: x is not authorized to perform: {action} on resource: arn:aws:ec2:r:1:{resource} because"
            ))
        };
        assert_eq!(said("ec2:RunInstances", "instance/*"), Cause::TypeDenied);
        assert_eq!(denial("You are not authorized to perform this operation."), Cause::TypeDenied);
        assert_eq!(said("ec2:RunInstances", "volume/*"), Cause::ActionDenied);
        assert_eq!(said("ec2:CreateTags", "instance/*"), Cause::ActionDenied);
    }
}
