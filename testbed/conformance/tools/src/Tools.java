import java.io.ByteArrayOutputStream;
import java.io.PrintStream;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;
import org.apache.pulsar.admin.cli.PulsarAdminTool;
import org.apache.pulsar.client.cli.PulsarClientTool;

/** Runs pulsar-admin and pulsar-client, one command at a time. Most run in this process, as in pulsar-shell, to save a JVM's start. */
final class Tools {
    /** Far below the five minutes that pulsar-admin waits for an answer. */
    private static final int PATIENCE_SECONDS = 60;
    private static final Map<String, Class<?>> MAIN = Map.of("pulsar-admin", PulsarAdminTool.class, "pulsar-client", PulsarClientTool.class);

    record Outcome(boolean succeeded, String printed) {}

    private static final class Admin extends PulsarAdminTool {
        Admin(Properties configuration) throws Exception {
            super(configuration);
        }

        boolean succeeds(String[] args) {
            return run(args);
        }
    }

    private final PrintStream log = System.out;
    private final ByteArrayOutputStream printed = new ByteArrayOutputStream();
    private final Properties configuration = new Properties();
    private final Admin admin;

    Tools(String httpUrl, String pulsarUrl) throws Exception {
        configuration.putAll(Map.of("webServiceUrl", httpUrl, "brokerServiceUrl", pulsarUrl));
        System.setProperty("org.slf4j.simpleLogger.logFile", "tools-own.log");
        System.setOut(new PrintStream(printed, true) {
            @Override
            public void close() {
                flush(); // some commands close it, and the next one needs it
            }
        });
        System.setErr(System.out);
        Thread.setDefaultUncaughtExceptionHandler((thread, thrown) -> thrown.printStackTrace(log));
        admin = new Admin(configuration);
    }

    Outcome run(List<String> words) {
        String[] args = words.subList(1, words.size()).toArray(String[]::new);
        boolean isAdmin = MAIN.get(words.get(0)) == PulsarAdminTool.class;
        printed.reset();
        Boolean succeeded = CompletableFuture
                .supplyAsync(() -> isAdmin ? admin.succeeds(args) : new PulsarClientTool(configuration).run(args) == 0, task -> new Thread(task).start())
                .completeOnTimeout(null, PATIENCE_SECONDS, TimeUnit.SECONDS).join();
        return outcome(words, succeeded, printed.toString());
    }

    Outcome runAlone(List<String> words) throws Exception {
        Path file = Path.of("client.conf"), output = Path.of("alone.log");
        try (var writer = Files.newBufferedWriter(file)) {
            configuration.store(writer, null);
        }
        List<String> command = new ArrayList<>(List.of("java", "-XX:TieredStopAtLevel=1", "-cp", System.getProperty("java.class.path"), MAIN.get(words.get(0)).getName(), file.toString()));
        command.addAll(words.subList(1, words.size()));
        Process process = new ProcessBuilder(command).redirectErrorStream(true).redirectOutput(output.toFile()).start();
        Boolean succeeded = process.waitFor(PATIENCE_SECONDS, TimeUnit.SECONDS) ? Boolean.valueOf(process.exitValue() == 0) : null;
        process.destroyForcibly();
        return outcome(words, succeeded, Files.readString(output));
    }

    /** A command that hangs, for which succeeded is null, ends the run: it would print into the next one's output. */
    private Outcome outcome(List<String> words, Boolean succeeded, String text) {
        log.println("$ " + String.join(" ", words) + "\n" + text);
        if (succeeded == null) {
            log.println("The command did not return.");
            Runtime.getRuntime().halt(1);
        }
        return new Outcome(succeeded, text);
    }
}
