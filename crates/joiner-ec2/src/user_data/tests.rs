//! The user data that each image family gets.

mod fidelity;

use mail_parser::{MessageParser, MimeHeaders};
use serde_json::{Value, json};

use super::*;

const HOSTILE: &str = "'\" $(touch x)\n--//--\n[settings.x]\nkind: Other";
const MIME: &str = "MIME-Version: 1.0\r\nContent-Type: multipart/mixed; boundary=\"B\"\r\n\r\n--B\r\n\
    Content-Type: text/x-shellscript\r\nContent-Transfer-Encoding: base64\r\n\r\nZWNobw==\r\n--B--\r\n";

fn class_spec(spec: Value) -> ClassSpec {
    let mut whole = json!({"subnetSelectorTerms": [], "securityGroupSelectorTerms": [], "amiSelectorTerms": []});
    whole.as_object_mut().unwrap().extend(spec.as_object().unwrap().clone());
    serde_json::from_value(whole).unwrap()
}

fn rendered(spec: Value, cluster_name: &str, taint_value: &str) -> Result<String, String> {
    let labels = [("team", "a"), ("node-role.kubernetes.io/x", "y"), ("odd", HOSTILE)];
    let spec = class_spec(spec);
    let Kubelet { kube_reserved, system_reserved, .. } = spec.common_kubelet();
    let node = Bootstrap {
        cluster_name,
        endpoint: "e",
        ca_bundle: "Q0E=",
        service_cidr: "10.0.0.0/16",
        dns: Some("fd00::a"),
        labels: &labels.map(|(key, value)| (key.into(), value.into())).into(),
        taints: &[Taint { value: taint_value.into(), ..Taint::new("k", TaintEffect::NoSchedule) }],
        sizing: &Sizing { max_pods: 29, kube_reserved, system_reserved },
        image_name: "bottlerocket-aws-k8s-1.34-x86_64-v1.9.0-abc",
    };
    render(&spec, &node)
}

fn parts(text: &str) -> Vec<(String, String)> {
    let message = MessageParser::default().parse(text).unwrap();
    let part = |part: &mail_parser::MessagePart| {
        (part.content_type().unwrap().subtype().unwrap().into(), String::from_utf8(part.contents().into()).unwrap())
    };
    message.parts[1..].iter().map(part).collect()
}

#[test]
fn users_text_cannot_change_a_node_config() {
    let script = "#!/bin/sh\necho\n--//\nContent-Type: text/plain\n\nx";
    let parts = parts(&rendered(json!({"amiFamily": "AL2023", "userData": script}), "c", HOSTILE).unwrap());
    assert_eq!((parts.len(), parts[0].1.as_str()), (2, script));
    let kubelet = &serde_saphyr::from_str::<Value>(&parts[1].1).unwrap()["spec"]["kubelet"];
    assert_eq!(kubelet["config"]["registerWithTaints"][0]["value"], HOSTILE);
    assert_eq!(kubelet["flags"][0], "--node-labels=\"karpenter.sh/do-not-sync-taints=true,team=a\"");
}

#[test]
fn own_parts_are_typed_and_come_first() {
    let first = |family: &str, own: &str| {
        parts(&rendered(json!({"amiFamily": family, "userData": own}), "c", "").unwrap()).remove(0)
    };
    assert_eq!(first("AL2023", "kind: NodeConfig").0, "node.eks.aws");
    assert_eq!(first("AL2", "kind: NodeConfig").0, "x-shellscript");
    for family in ["AL2023", "AL2"] {
        assert_eq!(first(family, "#cloud-config\npackages: [x]").0, "cloud-config");
        assert_eq!(first(family, MIME), ("x-shellscript".into(), "echo".into()));
        assert!(rendered(json!({"amiFamily": family, "userData": "Content-Type: text/plain\n\nx"}), "c", "").is_err());
    }
}

#[test]
fn a_real_shell_passes_the_bootstrap_script_each_value_whole() {
    let kubelet =
        json!({"evictionSoft": {"memory.available": "5%"}, "evictionSoftGracePeriod": {"memory.available": "90s"}});
    let spec = json!({"amiFamily": "AL2", "kubelet": kubelet, "instanceStorePolicy": "RAID0"});
    let script = parts(&rendered(spec, HOSTILE, "v").unwrap()).remove(0).1;
    let call = format!("printf '%s\\0' {}", script.split_once("/etc/eks/bootstrap.sh").unwrap().1);
    let printed =
        String::from_utf8(std::process::Command::new("sh").args(["-c", &call]).output().unwrap().stdout).unwrap();
    let flags = "--node-labels=\"karpenter.sh/do-not-sync-taints=true,team=a\" \
        --register-with-taints=\"k=v:NoSchedule,karpenter.sh/unregistered:NoExecute\" --max-pods=29 \
        --eviction-soft=\"memory.available<5%\" --eviction-soft-grace-period=\"memory.available=1m30s\"";
    let options =
        "--apiserver-endpoint|e|--b64-cluster-ca|Q0E=|--ip-family|ipv6|--dns-cluster-ip|fd00::a|--use-max-pods|false";
    assert_eq!(
        printed.replace('\0', "|"),
        format!("{HOSTILE}|{options}|--kubelet-extra-args|{flags}|--local-disks|raid0|")
    );
}

#[test]
fn what_would_reach_a_command_line_unquoted_is_refused() {
    for family in ["AL2", "Windows2022"] {
        let with = |kubelet: Value| rendered(json!({"amiFamily": family, "kubelet": kubelet}), "c", "").unwrap_err();
        assert!(rendered(json!({"amiFamily": family}), "c", HOSTILE).unwrap_err().contains("the taint"));
        assert!(with(json!({"kubeReserved": {"cpu": HOSTILE}})).contains("spec.kubelet"));
        assert!(with(json!({"clusterDNS": [HOSTILE]})).contains("clusterDNS"));
        assert!(
            with(json!({"evictionSoftGracePeriod": {"pid.available": HOSTILE}})).contains("evictionSoftGracePeriod")
        );
    }
}

#[test]
fn windows_runs_the_users_script_first() {
    let text = rendered(json!({"amiFamily": "Windows2022", "userData": "mkdir x"}), "it's \u{2019}", "").unwrap();
    assert!(text.starts_with("<powershell>\nmkdir x\n& ") && text.ends_with(" -DNSClusterIP 'fd00::a'\n</powershell>"));
    assert!(text.contains("-EKSClusterName 'it''s \u{2019}\u{2019}' -APIServerEndpoint 'e'"));
}

#[test]
fn bottlerocket_keeps_the_users_settings_under_the_clusters() {
    let own = "[settings.kubernetes]\nmax-pods = 1\nseccomp-default = true\nkube-reserved = {cpu = '1'}\nsystem-reserved = {cpu = '1'}\n\
        [settings.kubernetes.node-labels]\nteam = 'b'\nown = 'c'\n[settings.ntp]\ntime-servers = ['t']";
    let spec = json!({"amiFamily": "Bottlerocket", "userData": own, "instanceStorePolicy": "RAID0", "kubelet": {"kubeReserved": {"memory": "1Gi"}}});
    let settings = &toml::from_str::<Value>(&rendered(spec, "c", HOSTILE).unwrap()).unwrap()["settings"];
    let expected = json!({
        "cluster-name": "c", "api-server": "e", "cluster-certificate": "Q0E=", "max-pods": 29, "cluster-dns-ip": "fd00::a",
        "seccomp-default": true, "kube-reserved": {"memory": "1Gi"}, "system-reserved": {"cpu": "1"},
        "node-labels": {"team": "a", "own": "c", "karpenter.sh/do-not-sync-taints": "true"},
        "node-taints": {"k": [format!("{HOSTILE}:NoSchedule")], "karpenter.sh/unregistered": [":NoExecute"]},
    });
    assert_eq!((&settings["kubernetes"], &settings["ntp"]["time-servers"][0]), (&expected, &json!("t")));
    assert_eq!(settings["bootstrap-commands"]["000-mount-instance-storage"]["commands"][1][3], "--dirs");
    assert!(
        rendered(json!({"amiFamily": "Bottlerocket", "userData": "a = 1\n#!\necho hi"}), "c", "")
            .unwrap_err()
            .contains("line 3")
    );
}

#[test]
fn every_resolver_reaches_the_node() {
    let resolvers = json!(["169.254.20.10", "10.100.0.10"]);
    let with =
        |family: &str| rendered(json!({"amiFamily": family, "kubelet": {"clusterDNS": resolvers}}), "c", "").unwrap();
    let bottlerocket = |text: &str| toml::from_str::<Value>(text).unwrap()["settings"]["kubernetes"].take();
    assert_eq!(bottlerocket(&with("Bottlerocket"))["cluster-dns-ip"], resolvers);
    assert!(with("AL2023").contains(&format!("\"clusterDNS\":{resolvers}")));
    for family in ["AL2", "Windows2022"] {
        assert!(with(family).contains(" --cluster-dns=169.254.20.10,10.100.0.10"), "{family}");
    }
    let own = format!("settings.kubernetes.cluster-dns-ip = {resolvers}");
    let text = rendered(json!({"amiFamily": "Bottlerocket", "userData": own}), "c", "").unwrap();
    assert_eq!(bottlerocket(&text)["cluster-dns-ip"], resolvers);
}

#[test]
fn bottlerocket_keys_that_karpenter_drops_are_dropped_and_named() {
    let own = "[settings.kubernetes]\nmax-pod = 1\nregistry-qps = 5\n[settings.kubernetes.static-pods.a]\nenabled = true\nnote = 'x'\n\
        [settings.bootstrap-commands.b]\nmode = 'once'\nretries = 3";
    let spec = json!({"amiFamily": "Bottlerocket", "userData": own});
    let settings = &toml::from_str::<Value>(&rendered(spec.clone(), "c", "").unwrap()).unwrap()["settings"];
    let kubernetes = &settings["kubernetes"];
    assert!(kubernetes.get("max-pod").is_none() && kubernetes["registry-qps"] == 5);
    assert_eq!(kubernetes["static-pods"], json!({"a": {"enabled": true}}));
    assert_eq!(settings["bootstrap-commands"], json!({"b": {"mode": "once"}}));
    let notes = crate::idle_settings(&class_spec(spec)).concat();
    for key in ["settings.kubernetes.max-pod", "static-pods.a.note", "bootstrap-commands.b.retries"] {
        assert!(notes.contains(key), "{notes}");
    }
}
