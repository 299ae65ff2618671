//! Reports, as a real browser reads them.

use std::path::Path;

use joiner_testkit::*;

use crate::*;

/// The page as Chromium has built it.
pub fn opened(page: &Path) -> Option<String> {
    let mut browser = Command::new(installed("JOINER_BROWSER")?);
    browser.args([
        "--headless",
        "--disable-gpu",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
    ]);
    browser
        .args(["--disable-sync", "--dump-dom"])
        .arg(format!("--user-data-dir={}", page.with_extension("profile").display()));
    // Chromium does not start as root with its sandbox on.
    let is_root = std::os::unix::fs::MetadataExt::uid(&page.metadata().unwrap()) == 0;
    let output = browser.args(is_root.then_some("--no-sandbox")).arg(page).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Some(String::from_utf8(output.stdout).unwrap())
}

#[test]
fn a_report_has_its_charts_and_nodes_and_names_stay_text() {
    let folder = tempfile::tempdir().unwrap();
    let name = "\"><img src=x onerror=alert(1)><b id=planted>\u{1b}[2J";
    let hostile =
        |suffix: &str, cpu: &str| deployment("web", 2, cpu, "1Gi").with("/metadata/name", format!("{name}{suffix}"));
    let input = format!("{}\n{}", hostile("a", "20"), hostile("b", "900"));
    for (verb, charts) in [("plan", 2), ("simulate", 3)] {
        let path = folder.path().join(format!("{verb}.html"));
        joiner(&format!("{verb} {POOLS} - --report {}", path.display()), &input).unwrap();
        let written = std::fs::read_to_string(&path).unwrap();
        assert!(
            !written.contains("<img")
                && !written.contains('\u{1b}')
                && !written.contains("http:")
                && !written.contains("https:")
        );
        let Some(page) = opened(&path) else { continue };
        let count = |tag: &str| page.matches(tag).count();
        assert_eq!((count("</svg>"), count("</figure>"), count("</table>")), (charts, 2, 1), "{page}");
        assert!(
            page.contains("</i>default/\"&gt;&lt;img src=x onerror=alert(1)&gt;") && !page.contains("id=\"planted\""),
            "{page}"
        );
    }
}
