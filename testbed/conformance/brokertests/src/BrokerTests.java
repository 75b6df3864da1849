import java.io.IOException;
import java.lang.reflect.Method;
import java.lang.reflect.Modifier;
import java.net.JarURLConnection;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardOpenOption;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import java.util.jar.JarEntry;
import java.util.jar.JarFile;
import org.apache.pulsar.broker.service.SharedPulsarBaseTest;
import org.testng.ITestListener;
import org.testng.ITestResult;
import org.testng.IConfigurationListener;
import org.testng.TestNG;
import org.testng.annotations.Test;
import org.testng.xml.XmlClass;
import org.testng.xml.XmlInclude;
import org.testng.xml.XmlSuite;
import org.testng.xml.XmlTest;

/**
 * Lists or runs the test methods of Pulsar's subclasses of SharedPulsarBaseTest, named as in NullValueTest.keyValueNullTest.
 * A method passes if all of its cases do, and their set-up and clean-up.
 */
final class BrokerTests implements ITestListener, IConfigurationListener {
    private static final String BASE = "org/apache/pulsar/broker/service/SharedPulsarBaseTest";
    /** For a case that has no time limit of its own. */
    private static final String PATIENCE_MILLIS = "120000";

    private int passed;
    private final List<String> failures = new ArrayList<>();

    private BrokerTests() {}

    /** Takes "list" or "run VERDICTS TEST...". */
    public static void main(String[] args) throws Exception {
        JarFile jar = testsJar();
        Map<String, Class<?>> classes = subclasses(jar);
        if (args[0].equals("list")) {
            classes.forEach((name, type) -> Arrays.stream(type.getMethods()).filter(BrokerTests::isTest)
                    .map(method -> name + "." + method.getName()).sorted().distinct().forEach(System.out::println));
            return;
        }
        unpackKeys(jar);
        for (String test : Arrays.copyOfRange(args, 2, args.length)) {
            String[] parts = test.split("\\.");
            System.out.println("=== " + test);
            long began = System.nanoTime();
            String failure = new BrokerTests().run(classes.get(parts[0]), parts[1]).replaceAll("\\s+", " ");
            String verdict = test + "\t" + (System.nanoTime() - began) / 1e9 + "\t" + failure + "\n";
            Files.writeString(Path.of(args[1]), verdict, StandardOpenOption.CREATE, StandardOpenOption.APPEND);
        }
        Runtime.getRuntime().halt(0); // tests leave clients open
    }

    /** Returns the jar whose base class ours stands before. */
    private static JarFile testsJar() throws IOException {
        return ((JarURLConnection) Collections.list(ClassLoader.getSystemResources(BASE + ".class")).get(1).openConnection()).getJarFile();
    }

    /** The tests of encryption read their keys from Pulsar's source tree. */
    private static void unpackKeys(JarFile jar) throws IOException {
        for (JarEntry entry : Collections.list(jar.entries())) {
            if (entry.getName().startsWith("certificate/") && !entry.isDirectory()) {
                Path file = Path.of("src/test/resources", entry.getName());
                Files.createDirectories(file.getParent());
                Files.writeString(file, read(jar, entry), StandardCharsets.ISO_8859_1);
            }
        }
    }

    /** Finds them by their bytes, since many other classes in the jar cannot be loaded without Pulsar's build. */
    private static Map<String, Class<?>> subclasses(JarFile jar) throws Exception {
        Map<String, String> contents = new TreeMap<>();
        for (JarEntry entry : Collections.list(jar.entries())) {
            if (entry.getName().endsWith(".class") && !entry.getName().contains("$")) {
                contents.put(entry.getName().replace(".class", ""), read(jar, entry));
            }
        }
        Map<String, Class<?>> found = new TreeMap<>();
        for (List<String> parents = new ArrayList<>(List.of(BASE)); !parents.isEmpty(); ) {
            String parent = parents.remove(0);
            for (Map.Entry<String, String> file : contents.entrySet()) {
                if (!file.getValue().contains(parent)) {
                    continue;
                }
                Class<?> type = Class.forName(file.getKey().replace('/', '.'), false, ClassLoader.getSystemClassLoader());
                if (SharedPulsarBaseTest.class.isAssignableFrom(type) && type.getSuperclass().getName().equals(parent.replace('/', '.'))) {
                    parents.add(file.getKey());
                    if (!Modifier.isAbstract(type.getModifiers()) && found.put(type.getSimpleName(), type) != null) {
                        throw new IllegalStateException("two classes are named " + type.getSimpleName());
                    }
                }
            }
        }
        return found;
    }

    private static String read(JarFile jar, JarEntry entry) throws IOException {
        try (var content = jar.getInputStream(entry)) {
            return new String(content.readAllBytes(), StandardCharsets.ISO_8859_1);
        }
    }

    /** As in TestNG, a class that is marked as a test makes one of each public method that has no other role. */
    private static boolean isTest(Method method) {
        if (method.isAnnotationPresent(Test.class)) {
            return method.getAnnotation(Test.class).enabled();
        }
        Test ofClass = method.getDeclaringClass().getAnnotation(Test.class);
        return ofClass != null && ofClass.enabled() && method.getReturnType() == void.class && !Modifier.isStatic(method.getModifiers())
                && Arrays.stream(method.getAnnotations()).noneMatch(role -> role.annotationType().getName().startsWith("org.testng."));
    }

    /** Returns why the method failed, or nothing. */
    private String run(Class<?> type, String method) {
        XmlSuite suite = new XmlSuite();
        suite.setTimeOut(PATIENCE_MILLIS);
        XmlClass only = new XmlClass(type);
        only.setIncludedMethods(List.of(new XmlInclude(method)));
        new XmlTest(suite).setXmlClasses(List.of(only));
        TestNG runner = new TestNG(false);
        runner.setVerbose(0);
        runner.setXmlSuites(List.of(suite));
        runner.addListener(this);
        try {
            runner.run();
        } catch (RuntimeException | LinkageError e) {
            return e.toString();
        }
        if (!failures.isEmpty()) {
            return failures.get(0) + " (" + failures.size() + " failed, " + passed + " passed)";
        }
        return passed == 0 ? "no case ran" : "";
    }

    @Override
    public synchronized void onTestSuccess(ITestResult result) {
        passed++;
    }

    @Override
    public synchronized void onTestFailure(ITestResult result) {
        StringBuilder failure = new StringBuilder(result.getName()).append(Arrays.toString(result.getParameters()));
        for (Throwable cause = result.getThrowable(); cause != null; cause = cause.getCause()) {
            failure.append(String.format(": %.400s", cause));
            Arrays.stream(cause.getStackTrace()).filter(frame -> frame.getClassName().endsWith("Test") && !frame.getClassName().contains("SharedPulsar"))
                    .findFirst().ifPresent(frame -> failure.append(" at line ").append(frame.getLineNumber()));
        }
        failures.add(failure.toString());
        if (result.getThrowable() != null) {
            result.getThrowable().printStackTrace();
        }
    }

    @Override
    public void onTestSkipped(ITestResult result) {
        onTestFailure(result);
    }

    @Override
    public void onConfigurationFailure(ITestResult result) {
        onTestFailure(result);
    }
}
