import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardOpenOption;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.concurrent.TimeUnit;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import java.util.stream.Stream;

/**
 * Lists or runs the cases in the folder scripts, named as in topics.lifecycle. A line of a script is one of these:
 *
 * <pre>
 * == NAME                   starts a case
 * pulsar-admin WORDS        a command that must succeed; so is pulsar-client
 * fails COMMAND             one that must fail
 * until COMMAND             one that is repeated until it succeeds, and prints what is expected
 * alone COMMAND             one that gets a process of its own, as from a shell
 *   has REGEXP              what the command above must print; a group (?&lt;NAME&gt;...) sets $NAME
 *   lacks REGEXP            what it must not print
 * </pre>
 *
 * In what is printed, each run of white space counts as one space, and quotation marks are left out. A case starts with a tenant
 * $TENANT and a namespace $NS of its own, in the cluster $CLUSTER. $T is a topic in it that does not exist yet. $FILES is the
 * folder of the scripts, and the stage's settings are variables too.
 */
final class Scripts {
    private static final Path FOLDER = Path.of(System.getProperty("check.folder"), "scripts");
    private static final Pattern VARIABLE = Pattern.compile("\\$\\{?([A-Z_]+)}?");
    private static final Pattern GROUP = Pattern.compile("\\(\\?<([A-Z]+)>");
    private static final int PATIENCE_SECONDS = 30;

    private record Step(String place, String command, List<String> expectations) {}

    private final Map<String, String> variables = new HashMap<>();
    private final Tools tools;

    private Scripts(Tools tools, String name) {
        this.tools = tools;
        System.getenv().forEach((key, value) -> variables.put(key.replaceFirst("^CHECK_", ""), value));
        String tenant = name.replace('.', '-');
        variables.putAll(Map.of("TENANT", tenant, "NS", tenant + "/ns", "T", "persistent://" + tenant + "/ns/t", "CLUSTER", "standalone", "FILES", FOLDER.toString()));
        variables.put("STANDALONE_WS", variables.get("STANDALONE_HTTP").replace("http", "ws"));
    }

    /** Takes "list" or "run VERDICTS CASE...". */
    public static void main(String[] args) throws Exception {
        Map<String, List<Step>> cases = read();
        if (args[0].equals("list")) {
            cases.keySet().forEach(System.out::println);
            return;
        }
        Tools tools = new Tools(System.getenv("CHECK_STANDALONE_HTTP"), System.getenv("CHECK_STANDALONE_PULSAR"));
        for (String name : Arrays.copyOfRange(args, 2, args.length)) {
            long began = System.nanoTime();
            String failure = new Scripts(tools, name).run(cases.get(name));
            String verdict = name + "\t" + (System.nanoTime() - began) / 1e9 + "\t" + failure + "\n";
            Files.writeString(Path.of(args[1]), verdict, StandardOpenOption.CREATE, StandardOpenOption.APPEND);
        }
        Runtime.getRuntime().halt(0); // as the tools do
    }

    private static Map<String, List<Step>> read() throws IOException {
        Map<String, List<Step>> cases = new LinkedHashMap<>();
        try (Stream<Path> files = Files.list(FOLDER)) {
            for (Path file : files.filter(path -> path.toString().endsWith(".txt")).sorted().toList()) {
                List<Step> steps = null;
                int number = 0;
                for (String line : Files.readAllLines(file)) {
                    String place = file.getFileName() + ":" + ++number;
                    if (line.startsWith("== ")) {
                        steps = new ArrayList<>(List.of(
                                new Step(place, "pulsar-admin tenants create $TENANT -c $CLUSTER", List.of()),
                                new Step(place, "pulsar-admin namespaces create $NS -b 4", List.of())));
                        cases.put(file.getFileName().toString().replace("txt", line.substring(3)), steps);
                    } else if (line.startsWith("  has ") || line.startsWith("  lacks ")) {
                        steps.get(steps.size() - 1).expectations().add(line.strip());
                    } else if (!line.isBlank() && !line.startsWith("#")) {
                        steps.add(new Step(place, line, new ArrayList<>()));
                    }
                }
            }
        }
        return cases;
    }

    /** Returns what went wrong at the first step that failed, or nothing. */
    private String run(List<Step> steps) throws Exception {
        for (Step step : steps) {
            long deadline = System.nanoTime() + TimeUnit.SECONDS.toNanos(PATIENCE_SECONDS);
            String failure = attempt(step);
            while (!failure.isEmpty() && step.command().startsWith("until ") && System.nanoTime() < deadline) {
                Thread.sleep(200);
                failure = attempt(step);
            }
            if (!failure.isEmpty()) {
                return step.place() + ": " + step.command() + ": " + failure;
            }
        }
        return "";
    }

    private String attempt(Step step) throws Exception {
        List<String> words = new ArrayList<>(List.of(expand(step.command()).split(" +")));
        String manner = words.get(0).startsWith("pulsar-") ? "" : words.remove(0);
        Tools.Outcome outcome = manner.equals("alone") ? tools.runAlone(words) : tools.run(words);
        String printed = outcome.printed().replace("\"", "").replaceAll("\\s+", " ").strip();
        String shown = String.format("; it printed: %.1500s", printed);
        if (outcome.succeeded() == manner.equals("fails")) {
            return (outcome.succeeded() ? "it succeeded" : "it failed") + shown;
        }
        for (String expectation : step.expectations()) {
            String[] parts = expand(expectation).split(" ", 2);
            Matcher found = Pattern.compile(parts[1]).matcher(printed);
            if (found.find() != parts[0].equals("has")) {
                return "it is not so that it " + parts[0] + " " + parts[1] + shown;
            }
            GROUP.matcher(parts[1]).results().forEach(group -> variables.put(group.group(1), found.group(group.group(1))));
        }
        return "";
    }

    private String expand(String text) {
        return VARIABLE.matcher(text).replaceAll(name -> Matcher.quoteReplacement(Objects.requireNonNull(variables.get(name.group(1)), name.group())));
    }
}
