//! Finds a class's images, and what each asks of the instance type.

use std::cmp::Reverse;

use joiner_api::nodeclass::{ClassSpec, Family, ImageRequirement, ImageStatus, ImageTerm};
use joiner_api::{Time, keys};

use crate::Provider;
use crate::api::{AwsResult, Filter, Image, filter};
use crate::provider::hours;
use crate::resolve::tag_filters;

const AL2023_VARIANTS: [(&str, &str); 5] =
    [("x86_64", "standard"), ("x86_64", "nvidia"), ("x86_64", "neuron"), ("arm64", "standard"), ("arm64", "nvidia")];

fn requirements(image: &Image, variant: &str) -> Option<Vec<ImageRequirement>> {
    let architecture =
        [("x86_64", "amd64"), ("arm64", "arm64")].into_iter().find(|(ec2, _)| *ec2 == image.architecture)?.1;
    let devices: &[(&str, &str)] = match variant {
        "standard" => &[("gpu", "DoesNotExist"), ("accelerator", "DoesNotExist")],
        "nvidia" => &[("gpu", "Exists")],
        "neuron" => &[("accelerator", "Exists")],
        _ => &[],
    };
    let on_devices = devices.iter().map(|(device, operator)| ImageRequirement {
        key: format!("karpenter.k8s.aws/instance-{device}-count"),
        operator: operator.to_string(),
        values: Vec::new(),
    });
    Some(
        [ImageRequirement { key: keys::ARCH.into(), operator: "In".into(), values: vec![architecture.into()] }]
            .into_iter()
            .chain(on_devices)
            .collect(),
    )
}

impl Provider {
    /// Newest first, and one for each set of requirements.
    pub(crate) async fn images(&self, spec: &ClassSpec, now: Time) -> AwsResult<Vec<ImageStatus>> {
        let mut found: Vec<(Image, &str)> = Vec::new();
        if let Some((Family::AL2023, version)) = spec.alias() {
            found = self.al2023_images(version, now).await?;
        }
        for term in spec.ami_selector_terms.iter().filter(|term| term.alias.is_none()) {
            found.extend(self.selected_images(term, now).await?.into_iter().map(|image| (image, "")));
        }
        let is_deprecated = |image: &Image| image.deprecated.is_some_and(|since| since <= now);
        found.sort_by_key(|(image, _)| (is_deprecated(image), Reverse((image.created, image.name.clone()))));
        let mut kept: Vec<(Time, ImageStatus)> = Vec::new();
        for (image, variant) in found {
            if let Some(requirements) =
                requirements(&image, variant).filter(|new| kept.iter().all(|(_, known)| known.requirements != *new))
            {
                kept.push((
                    image.created,
                    ImageStatus { deprecated: is_deprecated(&image), id: image.id, name: image.name, requirements },
                ));
            }
        }
        kept.sort_by(|a, b| b.0.cmp(&a.0).then(a.1.id.cmp(&b.1.id)));
        Ok(kept.into_iter().map(|(_, image)| image).collect())
    }

    async fn al2023_images(&self, version: &str, now: Time) -> AwsResult<Vec<(Image, &'static str)>> {
        let kubernetes = if self.settings.eks_control_plane {
            self.cluster(now).await?.version
        } else {
            self.control_plane.lock().await.version.clone()
        };
        let mut variants: Vec<(String, &'static str)> = Vec::new();
        for (architecture, variant) in AL2023_VARIANTS {
            let release = if version == "latest" {
                "recommended".into()
            } else {
                format!("amazon-eks-node-al2023-{architecture}-{variant}-{kubernetes}-{version}")
            };
            let name = format!(
                "/aws/service/eks/optimized-ami/{kubernetes}/amazon-linux-2023/{architecture}/{variant}/{release}/image_id"
            );
            variants.extend(self.image_parameter(&name, now, hours(24)).await?.map(|id| (id, variant)));
        }
        if variants.is_empty() {
            return Ok(Vec::new());
        }
        let images = self
            .available_images(vec![("image-id".into(), variants.iter().map(|(id, _)| id.clone()).collect())], &[])
            .await?;
        Ok(variants
            .into_iter()
            .filter_map(|(id, variant)| Some((images.iter().find(|image| image.id == id)?.clone(), variant)))
            .collect())
    }

    async fn selected_images(&self, term: &ImageTerm, now: Time) -> AwsResult<Vec<Image>> {
        let id = match (&term.id, &term.ssm_parameter) {
            (Some(id), _) => Some(id.clone()),
            (_, Some(name)) => self.image_parameter(name, now, hours(1) / 12).await?,
            _ => {
                let filters: Vec<Filter> =
                    term.name.iter().map(|name| filter("name", name)).chain(tag_filters(term.tags.as_ref())).collect();
                // Anyone can publish an image under a given name.
                let trusted = term.name.iter().flat_map(|_| ["self".to_owned(), "amazon".to_owned()]).collect();
                let owners: Vec<String> = term.owner.clone().map_or(trusted, |owner| vec![owner]);
                return if filters.is_empty() { Ok(Vec::new()) } else { self.available_images(filters, &owners).await };
            }
        };
        match id {
            Some(id) => self.available_images(vec![filter("image-id", &id)], &[]).await,
            None => Ok(Vec::new()),
        }
    }

    async fn available_images(&self, mut filters: Vec<Filter>, owners: &[String]) -> AwsResult<Vec<Image>> {
        filters.push(filter("state", "available"));
        self.aws.images(&filters, owners).await
    }

    /// Only "no such parameter" means no image. Any other failure must not make nodes look outdated.
    async fn image_parameter(&self, name: &str, now: Time, lifetime: std::time::Duration) -> AwsResult<Option<String>> {
        if let Some(id) = self.parameters.get(name, now).await {
            return Ok(Some(id));
        }
        match self.aws.parameter(name).await {
            Ok(value) if value.starts_with("ami-") => Ok(Some(self.parameters.put(name, value, now, lifetime).await)),
            Err(error) if error.code != "ParameterNotFound" => Err(error),
            _ => Ok(None),
        }
    }
}
