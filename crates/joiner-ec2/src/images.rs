//! Finds a class's images, and what each asks of the instance type.

use std::cmp::Reverse;

use joiner_api::nodeclass::{ClassSpec, ImageRequirement, ImageStatus, ImageTerm};
use joiner_api::{Time, keys};

use crate::Provider;
use crate::api::{AwsResult, Filter, Image, filter};
use crate::family::{Variant, parameters, unpublished};
use crate::provider::hours;
use crate::resolve::tag_filters;
use crate::validate::Flaw;

fn requirements(image: &Image, variant: Variant) -> Option<Vec<ImageRequirement>> {
    const GPUS: &str = "karpenter.k8s.aws/instance-gpu-count";
    const ACCELERATORS: &str = "karpenter.k8s.aws/instance-accelerator-count";
    let architecture =
        [("x86_64", "amd64"), ("arm64", "arm64")].into_iter().find(|(ec2, _)| *ec2 == image.architecture)?.1;
    let mut tests = match variant {
        Variant::Standard => vec![(GPUS, "DoesNotExist", None), (ACCELERATORS, "DoesNotExist", None)],
        Variant::Nvidia => vec![(GPUS, "Exists", None)],
        Variant::Neuron => vec![(ACCELERATORS, "Exists", None)],
        Variant::Windows(build) => vec![(keys::OS, "In", Some("windows")), (keys::WINDOWS_BUILD, "In", Some(build))],
        Variant::Unknown => Vec::new(),
    };
    tests.push((keys::ARCH, "In", Some(architecture)));
    tests.sort_by_key(|(key, ..)| key.len());
    let requirement = |(key, operator, value): (&str, &str, Option<&str>)| ImageRequirement {
        key: key.into(),
        operator: operator.into(),
        values: value.map(Into::into).into_iter().collect(),
    };
    Some(tests.into_iter().map(requirement).collect())
}

impl Provider {
    /// Newest first, and one for each set of requirements.
    pub(crate) async fn images(
        &self,
        spec: &ClassSpec,
        edition: &str,
        now: Time,
    ) -> AwsResult<Result<Vec<ImageStatus>, Flaw>> {
        if let Some(known) = self.images.get(edition, now).await {
            return Ok(Ok(known));
        }
        let mut found: Vec<(Image, Variant)> = Vec::new();
        if let Some((family, version)) = spec.alias() {
            let kubernetes = if self.settings.eks_control_plane {
                self.cluster(now).await?.version
            } else {
                self.control_plane.lock().await.version.clone()
            };
            if let Some(message) = unpublished(family, &kubernetes) {
                return Ok(Err(("UnsupportedAlias", message)));
            }
            found = self.aliased_images(parameters(family, version, &kubernetes), now).await?;
            if found.is_empty() {
                let message =
                    format!("{family} has no release {version:?} for Kubernetes {kubernetes}; correct the alias");
                return Ok(Err(("AMINotFound", message)));
            }
        }
        for term in spec.ami_selector_terms.iter().filter(|term| term.alias.is_none()) {
            found.extend(self.selected_images(term, now).await?.into_iter().map(|image| (image, Variant::Unknown)));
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
        if kept.is_empty() {
            return Ok(Err(("AMINotFound", "spec.amiSelectorTerms matches nothing".into())));
        }
        let kept = kept.into_iter().map(|(_, image)| image).collect();
        Ok(Ok(self.images.put(edition, kept, now, self.settings.image_interval).await))
    }

    async fn aliased_images(&self, parameters: Vec<(String, Variant)>, now: Time) -> AwsResult<Vec<(Image, Variant)>> {
        let mut named: Vec<(String, String, Variant)> = Vec::new();
        for (name, variant) in parameters {
            named.extend(self.image_parameter(&name, now, hours(24)).await?.map(|id| (name, id, variant)));
        }
        if named.is_empty() {
            return Ok(Vec::new());
        }
        let ids = named.iter().map(|(_, id, _)| id.clone()).collect();
        let (images, mut found) = (self.available_images(vec![("image-id".into(), ids)], &[]).await?, Vec::new());
        for (name, id, variant) in named {
            let image = images.iter().find(|image| image.id == id);
            // AWS withdraws a bad release by deprecating it, and points the parameter back at an earlier one.
            if image.is_none_or(|image| image.deprecated.is_some_and(|since| since <= now)) {
                self.parameters.shorten(&name, now + hours(1) / 2).await;
            }
            found.extend(image.map(|image| (image.clone(), variant)));
        }
        Ok(found)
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
